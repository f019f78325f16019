"""Llama 3.1 to 3.3. An answer is either text or one call, which may follow <|python_tag|>.

{"name": "f", "parameters": {"a": 1}}
"""

import json
from collections.abc import Sequence

from forerun.chat.request import Message, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.base import ToolFormat, one_call_a_turn
from forerun.chat.values import Values

_BEFORE_NAME, _AFTER_NAME = '{"name": "', '", "parameters": '


def _head(tool: Tool) -> str:
    return _BEFORE_NAME + tool.name + _AFTER_NAME


class Llama3(ToolFormat):
    signs, opening = ("<|start_header_id|>", '"parameters": ', "tool_calls"), "<|python_tag|>"
    marks, end_tokens = opening, ("<|eom_id|>",)

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        return one_call_a_turn(messages)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        # In the lexemes of JSON, or the lexer could not go on into an answer that only starts alike.
        head = ["{", '"name"', ": ", json.dumps(tool.name), ", ", '"parameters"', ": "]
        return f'{" ".join(map(quoted, head))} {Values.arguments(rules, tool)} "}}"'

    def answer_rule(
        self, rules: Rules, use: ToolUse, content: str | None, not_starting: Sequence[str], in_text: bool
    ) -> str:
        if not use.callable:
            return super().answer_rule(rules, use, content, not_starting, in_text)
        tag = rules.literal(self.opening) + "?" if rules.begins_with_token(self.opening) else ""
        if use.required or content:
            return f"{tag} {self.any_call_rule(rules, use)}" + ("" if use.required else f" | {content}")
        calls = [f'{rules.after_space(_head(tool))} {Values.arguments(rules, tool)} "}}"' for tool in use.callable]
        return f"{tag} {one_of(calls)} | {rules.text(not_starting=[*not_starting, *map(_head, use.callable)])}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.skip_space()
        yield from scanner.expect(_BEFORE_NAME)
        scanner.name_call((yield from scanner.collect(_AFTER_NAME))[0])
        yield from scanner.json_arguments()
        yield from scanner.expect("}")

    def read_answer(self, scanner: Scanner, use: ToolUse, in_text: bool) -> Reading[None]:
        heads = [tag + _head(tool) + "{" for tool in use.callable for tag in ("", self.opening)]
        if heads and (yield from scanner.peek(*heads, after_space=True)):
            scanner.open_call("")
            yield from scanner.accept(self.opening, after_space=True)
            yield from self.read_call(scanner, use)
        yield from scanner.until([], scanner.text)
