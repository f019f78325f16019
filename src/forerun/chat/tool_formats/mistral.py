"""Mistral's three forms, newest first.

[TOOL_CALLS]f[ARGS]{"a": 1}
[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}
[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1B2c3D4e"}]
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from forerun.chat.request import Message, Tool, ToolUse
from forerun.chat.rules import Rules, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.tool_formats.hermes import named_rule, read_named
from forerun.chat.values import Values

_ID = "/[A-Za-z0-9]{9}/"
_BEFORE_ID = '"id"', ":", '"'


def _short_id(given: str) -> str:
    """The templates refuse any but nine letters and digits."""
    return given if len(given) == 9 and given.isalnum() else hashlib.sha256(given.encode()).hexdigest()[:9]


def _with_short_ids(message: Message) -> Message:
    changes: dict[str, Any] = {}
    if calls := message.get("tool_calls"):
        changes["tool_calls"] = [{**call, "id": _short_id(call.get("id", ""))} for call in calls]
    if message["role"] == "tool":
        changes["tool_call_id"] = _short_id(message.get("tool_call_id", ""))
    return {**message, **changes}


class Mistral(ToolFormat):
    signs: tuple[str, ...] = ("[TOOL_CALLS]", "[ARGS]")
    marks, opening = "[TOOL_CALLS][CALL_ID][ARGS]", "[TOOL_CALLS]"

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        return list(map(_with_short_ids, messages))

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return f"{rules.literal(tool.name + '[ARGS]')} {rules.lexeme(rules.space)}? {Values.arguments(rules, tool)}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        name, end = yield from scanner.collect("[CALL_ID]", "[ARGS]")
        scanner.name_call(name)
        if end == "[CALL_ID]":
            yield from scanner.collect("[ARGS]")
        yield from scanner.json_arguments()


class MistralWithIds(Mistral):
    signs = (*Mistral.signs, "[CALL_ID]")

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        head = f"{quoted(tool.name)} ({rules.literal('[CALL_ID]')} {_ID})? {rules.literal('[ARGS]')}"
        return f"{head} {rules.lexeme(rules.space)}? {Values.arguments(rules, tool)}"


class MistralList(Mistral):
    signs = ("[TOOL_CALLS]",)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        with_id = f'({rules.spaced(",", *_BEFORE_ID)} {_ID} "\\"")?'
        return f"{named_rule(rules, tool)} {Values.arguments(rules, tool)} {with_id} {rules.spaced('}')}"

    def calls_rule(self, rules: Rules, use: ToolUse) -> str:
        return self.call_list_rule(rules, use)

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.expect_spaced("[")
        while True:
            yield from read_named(scanner)
            yield from scanner.collect("}")
            if (yield from scanner.expect(",", "]", after_space=True)) == "]":
                return
            scanner.open_call("")
