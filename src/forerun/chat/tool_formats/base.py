"""What a form of tool calls must supply: its signs in a template, its grammar, and its reader."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from forerun.chat.request import Message, Tool, ToolUse, WrittenCall
from forerun.chat.rules import Rules, one_of
from forerun.chat.scanner import LastCalls, Reading, Scanner
from forerun.chat.schema import arguments_of, members_of

RenderTurns = Callable[[Sequence[Message], Mapping[str, Any]], str]  # the template, with these variables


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

    @property
    def openings(self) -> Mapping[str, Sequence[str]]:
        """Each way in which a model begins a call, with the words that must follow it."""
        return {self.opening: ()}

    def is_in(self, template: str) -> bool:
        return all(sign in template for sign in self.signs)

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The conversation as this form's templates need it."""
        return messages

    def shown(self, tool: Tool) -> Mapping[str, Any]:
        """The tool as they need it."""
        return {
            "name": tool.name,
            "description": "",
            "parameters": {"type": "object", "properties": {}},
            **tool.definition,
        }

    def rendered(self, render: RenderTurns, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The place to mend the faults of its templates."""
        return render(messages, variables)

    def written(self, calls: Sequence[WrittenCall]) -> str:
        """As the model would write them, for a template that shows only text. Empty if none of its own does."""
        return ""

    @abstractmethod
    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """What follows the opening."""

    @abstractmethod
    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        """What follows the opening."""

    def call_list_rule(self, rules: Rules, use: ToolUse) -> str:
        """The calls in square brackets, with commas between them."""
        call = self.any_call_rule(rules, use)
        further = f"({rules.spaced(',')} {call})*" * use.parallel
        return f"{rules.spaced('[')} {call} {further} {rules.spaced(']')}"

    def any_call_rule(self, rules: Rules, use: ToolUse) -> str:
        return rules.rule(one_of([self.call_rule(rules, tool) for tool in use.callable]))

    def calls_rule(self, rules: Rules, use: ToolUse) -> str:
        """What follows the first opening."""
        call = self.any_call_rule(rules, use)
        further = one_of([rules.spaced(opening, *words) for opening, words in self.openings.items()])
        return f"{call} ({further} {call})*" if use.parallel else call

    def answer_rule(
        self, rules: Rules, use: ToolUse, content: str | None, not_starting: Sequence[str], in_text: bool
    ) -> str:
        """`content` is the rule of the text, unless that is free. `in_text` says that the prompt has begun it."""
        if not use.callable:
            assert content
            return content
        calls = rules.rule(f"{self.calls_rule(rules, use)} {rules.lexeme(rules.space)}?")
        rests = {opening: f"{rules.spaced(*words)} {calls}" for opening, words in self.openings.items()}
        if use.required or content:
            choices = [f"{rules.literal(opening)} {rest}" for opening, rest in rests.items()]
            return " | ".join(choices if use.required else [*choices, str(content)])
        choices = [f"{rules.text_through(one, not_starting, self.opening)} {rest}" for one, rest in rests.items()]
        return " | ".join([rules.text(self.opening, not_starting), *choices])

    def read_answer(self, scanner: Scanner, use: ToolUse, in_text: bool) -> Reading[None]:
        if use.callable and use.text_is_free:
            yield from scanner.until(list(self.openings), scanner.text, trims=True, passes=False)
        elif not (use.callable and (yield from scanner.peek(*self.openings))):
            yield from scanner.until([], scanner.text)
        yield from self._read_calls(use, scanner)

    def last_calls(self, use: ToolUse) -> LastCalls | None:
        if not (use.callable and use.text_is_free):
            return None
        return LastCalls(self.openings, partial(self._read_calls, use), partial(_is_sound, use))

    def _read_calls(self, use: ToolUse, scanner: Scanner) -> Reading[None]:
        while True:
            yield from scanner.skip_space()
            scanner.open_call(opening := (yield from scanner.expect(*self.openings)))
            yield from scanner.expect_spaced(*self.openings[opening])
            yield from self.read_call(scanner, use)


def _is_sound(use: ToolUse, call: WrittenCall) -> bool:
    """For one that no grammar has held."""
    try:
        arguments = json.loads(call.arguments, parse_constant=int)  # which refuses NaN
        json.dumps(arguments, ensure_ascii=False).encode()  # likewise half a character
    except (ValueError, RecursionError):
        return False
    return isinstance(arguments, dict) and any(
        all(name in arguments for name, (_, needed) in members_of(arguments_of(tool)).items() if needed)
        for tool in use.callable
        if tool.name == call.name
    )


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
