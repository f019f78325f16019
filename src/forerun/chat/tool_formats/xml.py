"""What the forms share that have a tag around each argument.

A string is written as it is, and any other value as JSON.
"""

import json
from abc import abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from forerun.chat.request import Schema, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner, UnexpectedError
from forerun.chat.schema import OF_TYPE, alternatives, arguments_of, members_of, values_of
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.tool_formats.literals import PYTHON_WORDS
from forerun.chat.values import Member, Values, object_members

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def types_of(node: Schema) -> set[Any]:
    if (listed := values_of(node)) is not None:
        return {_TYPE_NAMES.get(type(value), "null") for value in listed}
    kind = node.get("type", "object" if "properties" in node else None)
    return {kind} if isinstance(kind, str) else set(OF_TYPE)


def as_json(text: str, kinds: set[Any]) -> str:
    """It is a string, unless it reads as another type that the schema allows."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    with suppress(ValueError, RecursionError):
        kind = _TYPE_NAMES.get(type(json.loads(value := PYTHON_WORDS.get(text, text), parse_constant=refuse)), "null")
        if kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds) or "string" not in kinds):
            return value
    return json.dumps(text, ensure_ascii=False)


def words_of(node: Schema) -> list[str] | None:
    """The spellings of its values, if they are few."""
    if (listed := values_of(node)) is None and (kinds := types_of(node)) <= {"boolean", "null"}:
        listed = [True, False] if "boolean" in kinds else [None]
    if listed is None:
        return None
    words = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in listed]
    return words + [str(value) for value in listed if value is None or isinstance(value, bool)]


class Xml(ToolFormat):
    separator, escapes_strings = "\n", False
    parameter: str  # the tag of one, before its name
    after_name: str

    @abstractmethod
    def value_rule(self, values: Values, choices: Sequence[Schema], strict: bool) -> str:
        """Of one that meets any of the `choices`, with its end."""

    def name_rule(self, rules: Rules, name: str) -> str:
        return rules.literal(self.parameter + name + self.after_name)

    def parameters_rule(self, rules: Rules, tool: Tool, separator: str = "") -> str:
        values = Values(rules, tool.parameters or {}, strict=tool.strict)

        def value(node: Any) -> str:
            choices = alternatives(values.schema, node) or [{}] * (not tool.strict)
            return self.value_rule(values, choices, tool.strict) if choices else values.rule(False)

        declared, others = object_members(values, tool)
        members = [
            Member(f"{self.name_rule(rules, name)} {value(one)}", needed) for name, (one, needed) in declared.items()
        ]
        other = None if others is False else f"{self._other_rule(rules, declared)} {value(others)}"
        return values.any_order(members, other, separator)

    def _other_rule(self, rules: Rules, declared: Collection[str]) -> str:
        """The tag of a parameter that is not declared."""
        token, text = rules.leading_token(self.parameter)
        taken = [quoted(text + name + self.after_name) for name in declared]
        name = f"({quoted(text)} /[^>\\n{self.after_name[0]}]+/ {quoted(self.after_name)})"
        return f"{token} {rules.lexeme(name + f' & ~{one_of(taken)}' * bool(taken))}"

    def read_function(self, scanner: Scanner, use: ToolUse) -> Reading["Arguments"]:
        name, _ = yield from scanner.collect(self.after_name)
        if not (tool := next((tool for tool in use.callable if tool.name == name), None)):
            raise UnexpectedError
        scanner.name_call(name)
        return Arguments(scanner, tool)


class Arguments:
    """Those of the call that is being read."""

    def __init__(self, scanner: Scanner, tool: Tool) -> None:
        self.tool, self._scanner, self._schema, self._before = tool, scanner, arguments_of(tool), "{"
        self._members = members_of(self._schema)
        self.awaited = list(self._members)

    def begin(self, name: str) -> list[Schema]:
        """Gives the choices for its value."""
        self._scanner.arguments(f"{self._before}{json.dumps(name, ensure_ascii=False)}: ")
        self._before, self.awaited = ", ", [other for other in self.awaited if other != name]
        others = "patternProperties" in self._schema or self._schema.get("additionalProperties")
        return alternatives(self.tool.parameters or {}, self._members.get(name, (others, False))[0]) or [{}]

    def close(self) -> None:
        self._scanner.arguments("{}" if self._before == "{" else "}")
        self._scanner.close_call()
