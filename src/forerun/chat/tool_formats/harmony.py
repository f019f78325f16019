"""gpt-oss. Every part of an answer is a message with a header, and a call ends the answer.

<|channel|>final<|message|>Text
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}
 to=functions.f<|channel|>commentary json<|message|>{"a": 1}
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.chat.request import Message, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.base import ToolFormat, one_call_a_turn
from forerun.chat.tool_formats.outline import outlined
from forerun.chat.values import Values

_CHANNEL, _MESSAGE, _END, _NEXT = "<|channel|>", "<|message|>", "<|end|>", "<|start|>assistant"
_CONSTRAIN, _TO = "<|constrain|>", "to=functions."


def _one_text_beside_a_call(message: Message) -> Message:
    """The template shows either a thought or a text before a call, and refuses both."""
    if not (message.get("tool_calls") and message.get("thinking") and message["content"]):
        return message
    return {**message, "thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}


class Harmony(ToolFormat):
    signs, opening = (_CHANNEL, _MESSAGE, "<|start|>"), _CHANNEL
    marks = _CHANNEL + _CONSTRAIN + _MESSAGE + _END + _NEXT
    text_opening = f"{_CHANNEL}final{_MESSAGE}"
    end_tokens, delimiters = ("<|call|>", "<|return|>"), (_CONSTRAIN, _END)

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        return list(map(_one_text_beside_a_call, one_call_a_turn(messages)))

    def shown(self, tool: Tool) -> Mapping[str, Any]:
        return outlined(tool, deepest=1)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """With its header, in which the recipient comes before the channel or after it."""
        recipient, channel = quoted(f" {_TO}{tool.name}"), f'{rules.literal(_CHANNEL)} ("commentary" | "analysis")'
        header = f"({recipient} {channel} | {channel} {recipient}) {self._type_rule(rules)} {rules.literal(_MESSAGE)}"
        space = f"{rules.lexeme(rules.space)}?"
        return f"{header} {space} {Values.arguments(rules, tool)} {space}"

    def answer_rule(
        self, rules: Rules, use: ToolUse, content: str | None, not_starting: Sequence[str], in_text: bool
    ) -> str:
        text = content or rules.text()
        if in_text:
            return text
        channel, message = rules.literal(_CHANNEL), rules.literal(_MESSAGE)
        choices = [] if use.required else [f'{channel} "final" {self._type_rule(rules)} {message} {text}']
        if not use.callable:
            return one_of(choices)
        rest = rules.rule(one_of([*choices, self.any_call_rule(rules, use)]))
        if not use.text_is_free:
            return rest
        preamble = f'{channel} "commentary" {message}'
        stops = "" if use.required else f" | {preamble} {rules.text(_END)}"
        return f"({preamble} {rules.text_through(_END + _NEXT)})? {rest}{stops}"

    def last_calls(self, use: ToolUse) -> None:
        """A call is a message of its own, on either channel."""

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.json_arguments()

    def read_answer(self, scanner: Scanner, use: ToolUse, in_text: bool) -> Reading[None]:
        while True:
            header = "" if in_text else (yield from self._read_header(scanner))
            if use.callable and (name := re.search(rf"{re.escape(_TO)}([^\s<]+)", header)):
                scanner.open_call(header)
                scanner.name_call(name[1])
                yield from self.read_call(scanner, use)
            elif "analysis" in header or "to=" in header:
                yield from scanner.thought(_END)
            else:
                yield from scanner.until([_END], scanner.text)
            yield from scanner.expect_spaced(_NEXT)
            in_text = False

    def _type_rule(self, rules: Rules) -> str:
        return rules.rule(f'(" "? {rules.literal(_CONSTRAIN)} " "? "json" | " " ("json" | "code"))?')

    def _read_header(self, scanner: Scanner) -> Reading[str]:
        header = ""
        if (yield from scanner.peek(_CHANNEL, _TO, after_space=True)):
            while not header.endswith(_MESSAGE):
                header += "".join((yield from scanner.collect(_CHANNEL, _CONSTRAIN, _MESSAGE)))
        return header
