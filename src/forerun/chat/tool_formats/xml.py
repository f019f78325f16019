"""Qwen3-Coder, and Qwen3.5 and later. A string is written as it is, and any other value as JSON.

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

import json
from contextlib import suppress
from typing import Any

from forerun.chat.request import Schema, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.schema import OF_ANY_TYPE, OF_TYPE, alternatives, keywords, values_of
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.values import Member, Values, arguments_of, members_of

_FUNCTION, _PARAMETER, _AFTER_NAME = "\n<function=", "<parameter=", ">\n"
_AFTER_VALUE, _LAST, _CLOSING = "\n</parameter>\n", "</function>", "\n</tool_call>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates spell earlier calls
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _types(node: Schema) -> set[Any]:
    if (listed := values_of(node)) is not None:
        return {_TYPE_NAMES.get(type(value), "null") for value in listed}
    kind = node.get("type", "object" if "properties" in node else None)
    return {kind} if isinstance(kind, str) else set(OF_TYPE)


def _value_rule(values: Values, node: Any) -> str:
    end, choices = values.rules.literal(_AFTER_VALUE), []
    for one in alternatives(values.schema, node):
        if (listed := values_of(one)) is not None:
            texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in listed]
            choices.append(values.raw_string({"enum": texts}, _AFTER_VALUE))
        elif "string" in (kinds := _types(one)):
            choices.append(values.raw_string(one, _AFTER_VALUE))
        elif kinds <= {"boolean", "null"}:
            words = ["true", "false", "True", "False"] if "boolean" in kinds else ["null", "None"]
            choices.append(values.raw_string({"enum": words}, _AFTER_VALUE))
        else:
            choices.append(f"{values.rule(one)} {end}")
    return one_of(choices or [values.rule(False)])


def _as_json(text: str, kinds: set[Any]) -> str:
    """It is a string, unless it reads as another type that the schema allows."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        kind = _TYPE_NAMES.get(type(json.loads(value := _PYTHON.get(text, text), parse_constant=refuse)), "null")
        if kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds) or "string" not in kinds):
            return value
    return json.dumps(text, ensure_ascii=False)


class QwenXml(ToolFormat):
    signs, opening, separator = ("<tool_call>", "<function=", "<parameter="), "<tool_call>", "\n"
    marks, escapes_strings = opening + _CLOSING, False

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        values, schema = Values(rules, tool.parameters or {}, strict=tool.strict), arguments_of(tool)
        written = {"properties", "required", "additionalProperties"}
        rules.unenforced |= keywords(schema) & (OF_TYPE["object"] | OF_ANY_TYPE) - written
        declared = {_PARAMETER + name + _AFTER_NAME: member for name, member in members_of(schema).items()}
        members = [
            Member(f"{quoted(head)} {_value_rule(values, one)}", needed) for head, (one, needed) in declared.items()
        ]
        other = None
        if (others := values.others_of(schema)) is not False:
            taken = f" & ~{one_of(list(map(quoted, declared)))}" * bool(declared)
            head = rules.lexeme(f"({quoted(_PARAMETER)} /[^>\\n]+/ {quoted(_AFTER_NAME)}){taken}")
            other = f"{head} {_value_rule(values, others)}"
        head = quoted(_FUNCTION + tool.name + _AFTER_NAME)
        return f"{head} {values.any_order(members, other, '')} {rules.literal(_LAST + _CLOSING)}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.expect(_FUNCTION)
        name, _ = yield from scanner.collect(_AFTER_NAME)
        scanner.name_call(name)
        tool = next(tool for tool in use.callable if tool.name == name)
        schema, before = arguments_of(tool), "{"
        while (yield from scanner.expect(_PARAMETER, _LAST)) == _PARAMETER:
            name, _ = yield from scanner.collect(_AFTER_NAME)
            scanner.arguments(f"{before}{json.dumps(name, ensure_ascii=False)}: ")
            node, _ = members_of(schema).get(name, (schema.get("additionalProperties"), False))
            yield from self._read_value(scanner, set().union(*map(_types, alternatives(tool.parameters or {}, node))))
            before = ", "
        scanner.arguments("{}" if before == "{" else "}")
        scanner.close_call()
        yield from scanner.expect(_CLOSING)

    def _read_value(self, scanner: Scanner, kinds: set[Any]) -> Reading[None]:
        if "null" in kinds and (yield from scanner.accept("null" + _AFTER_VALUE, "None" + _AFTER_VALUE)):
            scanner.arguments("null")
        elif kinds <= {"string", "null"}:
            yield from scanner.string_argument(_AFTER_VALUE)
        elif kinds <= {"object", "array", "null"}:
            yield from scanner.until([_AFTER_VALUE], scanner.arguments)
        else:
            scanner.arguments(_as_json((yield from scanner.collect(_AFTER_VALUE))[0], kinds))
