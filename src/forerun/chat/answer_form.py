"""The form of one answer: perhaps a thought, and then text or tool calls. Its grammar and its reader agree on it."""

from collections.abc import Mapping
from dataclasses import dataclass

from forerun.chat.request import ToolUse
from forerun.chat.rules import Rules
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.thinking import THINK, Start, ThoughtTags
from forerun.chat.tool_formats.base import ToolFormat


@dataclass(frozen=True)
class AnswerForm:
    start: Start
    thought: ThoughtTags | None  # None if the model is not known to think
    format: ToolFormat
    tools: ToolUse
    markers: Mapping[str, int]  # the special tokens among the thought's and the format's markers

    @property
    def opens_a_turn(self) -> bool:
        return self.start is not Start.IN_TEXT

    def rule(self, rules: Rules, content: str | None) -> str:
        """`content` is a rule that the answer's text must follow."""
        tags, in_text = self.thought, self.start is Start.IN_TEXT
        if self.tools.required:  # a model that would rather not call would spend its tokens on white space
            rules.most_space = 1

        def answer(*not_starting: str) -> str:
            return rules.rule(self.format.answer_rule(rules, self.tools, content, not_starting, in_text))

        if self.start in (Start.AFTER_THOUGHT, Start.IN_TEXT):
            return answer(*[(tags or THINK).opening] * self.opens_a_turn)
        # Any model may open a thought where its text is free.
        if not tags and self.start is Start.MAY_THINK and (content or self.tools.required):
            return answer()
        tags = tags or THINK
        rest = f"{rules.text_through(tags.closing)} /\\n{{1,2}}/? {answer()}"
        if not (content or self.tools.required):  # as without a grammar, it may end at any place
            rest = rules.rule(f"{rest} | {rules.text(tags.closing)}")
        if self.start is Start.IN_THOUGHT:
            return rest
        return f"{rules.after_space(tags.opening)} {rest} | {answer(tags.opening)}"

    def read(self, scanner: Scanner) -> Reading[None]:
        tags, start = self.thought or THINK, self.start
        if start is Start.IN_THOUGHT or (
            self.opens_a_turn and (yield from scanner.accept(tags.opening, after_space=True))
        ):
            yield from scanner.thought(tags.closing, self.format.last_calls(self.tools))
            start = Start.AFTER_THOUGHT
        if start is Start.AFTER_THOUGHT:
            yield from scanner.skip_space()
        yield from self.format.read_answer(scanner, self.tools, start is Start.IN_TEXT)

    @property
    def forced_closing(self) -> str:
        """What ends a thought that has used up its budget."""
        tags = self.thought or THINK
        return tags.lead + tags.closing + ("" if self.tools.callable else self.format.text_opening)
