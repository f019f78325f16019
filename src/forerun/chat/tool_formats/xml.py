"""The forms with a tag around each argument. A string is written as it is, and any other value as JSON."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from forerun.chat.request import Schema, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.schema import OF_TYPE, alternatives, values_of
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.tool_formats.literals import PYTHON_WORDS, read_bracketed
from forerun.chat.values import Member, Values, arguments_of, members_of, object_members

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _types(node: Schema) -> set[Any]:
    if (listed := values_of(node)) is not None:
        return {_TYPE_NAMES.get(type(value), "null") for value in listed}
    kind = node.get("type", "object" if "properties" in node else None)
    return {kind} if isinstance(kind, str) else set(OF_TYPE)


def _as_json(text: str, kinds: set[Any]) -> str:
    """It is a string, unless it reads as another type that the schema allows."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        kind = _TYPE_NAMES.get(type(json.loads(value := PYTHON_WORDS.get(text, text), parse_constant=refuse)), "null")
        if kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds) or "string" not in kinds):
            return value
    return json.dumps(text, ensure_ascii=False)


class _Xml(ToolFormat):
    separator, escapes_strings = "\n", False
    # What follows the opening: function NAME after_name, then (parameter NAME after_name VALUE after_value)*, last.
    function: str
    parameter: str
    after_name: str
    after_value: str
    last: str
    closing = ""  # after `last`, with which the call is whole

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        values = Values(rules, tool.parameters or {}, strict=tool.strict)
        declared, others = object_members(values, tool)
        members = [
            Member(f"{rules.literal(self.parameter + name + self.after_name)} {self._value_rule(values, one)}", needed)
            for name, (one, needed) in declared.items()
        ]
        other = None if others is False else f"{self._other_rule(rules, declared)} {self._value_rule(values, others)}"
        head = quoted(self.function + tool.name + self.after_name)
        return f"{head} {values.any_order(members, other, '')} {rules.literal(self.last + self.closing)}"

    def _other_rule(self, rules: Rules, declared: Collection[str]) -> str:
        """The tag of a parameter that is not declared."""
        token, text = rules.leading_token(self.parameter)
        taken = [quoted(text + name + self.after_name) for name in declared]
        name = f"({quoted(text)} /[^>\\n{self.after_name[0]}]+/ {quoted(self.after_name)})"
        return f"{token} {rules.lexeme(name + f' & ~{one_of(taken)}' * bool(taken))}"

    def _value_rule(self, values: Values, node: Any) -> str:
        choices = []
        for one in alternatives(values.schema, node):
            if (listed := values_of(one)) is not None:
                texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in listed]
                choices.append(self._string_rule(values, {"enum": texts}))
            elif "string" in (kinds := _types(one)):
                choices.append(self._string_rule(values, one))
            elif kinds <= {"boolean", "null"}:
                words = ["true", "false", "True", "False"] if "boolean" in kinds else ["null", "None"]
                choices.append(values.raw_string({"enum": words}, self.after_value))
            else:
                choices.append(f"{values.rule(one)} {values.rules.literal(self.after_value)}")
        return one_of(choices or [values.rule(False)])

    def _string_rule(self, values: Values, node: Schema) -> str:
        return values.raw_string(node, self.after_value)

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.expect(self.function)
        name, _ = yield from scanner.collect(self.after_name)
        scanner.name_call(name)
        tool = next(tool for tool in use.callable if tool.name == name)
        schema, before = arguments_of(tool), "{"
        while (yield from scanner.expect(self.parameter, self.last)) == self.parameter:
            name, _ = yield from scanner.collect(self.after_name)
            scanner.arguments(f"{before}{json.dumps(name, ensure_ascii=False)}: ")
            node, _ = members_of(schema).get(name, (schema.get("additionalProperties"), False))
            yield from self._read_value(scanner, set().union(*map(_types, alternatives(tool.parameters or {}, node))))
            before = ", "
        scanner.arguments("{}" if before == "{" else "}")
        scanner.close_call()
        yield from scanner.expect(self.closing)

    def _read_value(self, scanner: Scanner, kinds: set[Any]) -> Reading[None]:
        end = self.after_value
        if "null" in kinds and (yield from scanner.accept("null" + end, "None" + end)):
            scanner.arguments("null")
        elif kinds <= {"string", "null"}:
            yield from scanner.string_argument(end)
        elif "string" not in kinds and (bracket := (yield from scanner.accept("{", "["))):
            yield from read_bracketed(scanner, bracket)  # a string within may hold the tag that ends a value
            yield from scanner.expect(end)
        else:
            scanner.arguments(_as_json((yield from scanner.collect(end))[0], kinds))


class QwenXml(_Xml):
    """Qwen3-Coder, and Qwen3.5 and later.

    <tool_call>
    <function=f>
    <parameter=a>
    1
    </parameter>
    </function>
    </tool_call>
    """

    signs, opening = ("<tool_call>", "<function=", "<parameter="), "<tool_call>"
    function, parameter, after_name, after_value = "\n<function=", "<parameter=", ">\n", "\n</parameter>\n"
    last, closing = "</function>", "\n</tool_call>"
    marks = opening + closing


class MiniCpmXml(_Xml):
    """MiniCPM5.

    <function name="f"><param name="a">1</param><param name="b"><![CDATA[a < b]]></param></function>
    """

    signs, opening = ('<function name="', '<param name="', "CDATA"), '<function name="'
    function, parameter, after_name, after_value, last = "", '<param name="', '">', "</param>", "</function>"
    _WRAPPED, _AFTER_WRAPPED = "<![CDATA[", f"]]>{after_value}"
    marks = opening + parameter + _WRAPPED + _AFTER_WRAPPED + last

    def _string_rule(self, values: Values, node: Schema) -> str:
        wrapped = f"{values.rules.literal(self._WRAPPED)} {values.raw_string(node, self._AFTER_WRAPPED)}"
        return one_of([values.raw_string(node, self.after_value, [self._WRAPPED]), wrapped])

    def _read_value(self, scanner: Scanner, kinds: set[Any]) -> Reading[None]:
        if not (yield from scanner.accept(self._WRAPPED)):
            yield from super()._read_value(scanner, kinds)
        elif "string" in kinds:
            yield from scanner.string_argument(self._AFTER_WRAPPED)
        else:
            scanner.arguments(_as_json((yield from scanner.collect(self._AFTER_WRAPPED))[0], kinds))
