"""What a form of tool calls must supply: its signs in a template, its grammar, and its reader."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from forerun.chat.request import Message, Tool, ToolUse, WrittenCall
from forerun.chat.rules import Rules, one_of
from forerun.chat.scanner import Reading, Scanner


class ToolFormat(ABC):
    """By default an answer is free text, and then calls that each begin with `opening`."""

    signs: tuple[str, ...]  # a template that has all of them writes this form
    marks: str  # all that it writes around names and values. Any of it may be a special token
    opening: str
    separator = ""  # between two calls
    text_opening = ""  # before an answer's text
    end_tokens: tuple[str, ...] = ()  # that end an answer after its calls
    delimiters: tuple[str, ...] = ()  # tags that a message must not spell, whatever the tokenizer says of them
    escapes_strings = True  # whether a string argument is written as JSON

    def is_in(self, template: str) -> bool:
        return all(sign in template for sign in self.signs)

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The conversation as this form's templates need it."""
        return messages

    def written(self, calls: Sequence[WrittenCall]) -> str:
        """As the model would write them, for a template that shows only text. Empty if none of its own does."""
        return ""

    @abstractmethod
    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """What follows the opening."""

    @abstractmethod
    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        """What follows the opening."""

    def any_call_rule(self, rules: Rules, use: ToolUse) -> str:
        return rules.rule(one_of([self.call_rule(rules, tool) for tool in use.callable]))

    def calls_rule(self, rules: Rules, use: ToolUse) -> str:
        """What follows the first opening."""
        call = self.any_call_rule(rules, use)
        return f"{call} ({rules.literal(self.separator + self.opening)} {call})*" if use.parallel else call

    def answer_rule(
        self, rules: Rules, use: ToolUse, content: str | None, not_starting: Sequence[str], in_text: bool
    ) -> str:
        """`content` is the rule of the text, unless that is free. `in_text` says that the prompt has begun it."""
        if not use.callable:
            assert content
            return content
        calls = rules.rule(self.calls_rule(rules, use))
        if use.required or content:
            return f"{rules.literal(self.opening)} {calls}" + ("" if use.required else f" | {content}")
        return f"{rules.text(self.opening, not_starting)} | {rules.text_through(self.opening, not_starting)} {calls}"

    def read_answer(self, scanner: Scanner, use: ToolUse, in_text: bool) -> Reading[None]:
        if use.callable and use.text_is_free:
            yield from scanner.until([self.opening], scanner.text, trims=True)
        elif not (use.callable and (yield from scanner.accept(self.opening))):
            yield from scanner.until([], scanner.text)
        while True:
            scanner.open_call(self.opening)
            yield from self.read_call(scanner, use)
            yield from scanner.expect(self.separator + self.opening)


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """For templates that show one call in a turn: each becomes a turn of its own, with its result behind it."""
    turns: list[Message] = []
    later: list[Message] = []
    for message in messages:
        if later and (message["role"] != "tool" or turns[-1]["role"] == "tool"):
            calls = [turn for turn in later if turn["tool_calls"][0]["id"] == message.get("tool_call_id")]
            for turn in (calls or later)[: 1 if message["role"] == "tool" else None]:
                later.remove(turn)
                turns.append(turn)
        first, *others = message.get("tool_calls") or [None]
        later += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
        turns.append({**message, "tool_calls": [first]} if others else message)
    return turns + later
