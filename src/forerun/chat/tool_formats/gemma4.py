"""Gemma 4. Its values are JSON's, with bare names, no spaces, and a token around each string in place of escapes.

<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from forerun.chat.request import Message, Schema, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.schema import OF_ANY_TYPE, OF_TYPE, alternatives, keywords, values_of
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.values import OF_EACH_TYPE, Values

_QUOTE, _CALL, _CLOSING = '<|"|>', "call:", "<tool_call|>"
_BARE_NAME = r"[^\s{}\[\],:<][^\n{}\[\],:<]*"


class _Values(Values):
    separator = ","

    def name(self, name: str) -> str:
        return quoted(f"{name}:") if re.fullmatch(_BARE_NAME, name) else f'{self._constant(name)} ":"'

    def other_name(self, taken: Sequence[str]) -> str:
        others = f" & ~{one_of([quoted(f'{name}:') for name in taken])}" if taken else ""
        return self.rules.lexeme(f"/{_BARE_NAME}:/{others}")

    def writes(self, node: Schema, kind: str) -> bool:
        bounds = [node.get("minItems", 0), node.get("maxItems", 0)]
        return values_of(node) is None and all(isinstance(bound, int) and bound >= 0 for bound in bounds)

    def leaf(self, node: Any) -> str:
        if node is False:
            return super().leaf(node)
        node = node if isinstance(node, dict) else {}
        if (listed := values_of(node)) is not None:
            return one_of(list(map(self._constant, listed)))
        if (kind := node.get("type")) == "string":
            return f"{self.rules.literal(_QUOTE)} {self.raw_string(node, _QUOTE)}"
        if kind in ("number", "integer", "boolean", "null"):
            return super().leaf(node)
        choices = alternatives(self.schema, node)
        if choices != [node]:  # a strict oneOf, of which only the choice is enforced
            self.rules.unenforced.add("oneOf")
            return one_of(list(map(self.rule, choices or [False])))
        self.rules.unenforced |= keywords(node) & OF_ANY_TYPE.union(*OF_TYPE.values())
        return one_of(list(map(self.rule, [one for one in OF_EACH_TYPE if one["type"] == kind] or OF_EACH_TYPE)))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self.rules.literal(_QUOTE)} {self.raw_string({'const': value}, _QUOTE)}"
        if isinstance(value, dict):
            return (
                '"{" '
                + ' "," '.join(f"{self.name(name)} {self._constant(one)}" for name, one in value.items())
                + ' "}"'
            )
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        return quoted(json.dumps(value))


class Gemma4(ToolFormat):
    signs, opening = ("<|tool_call>", _QUOTE), "<|tool_call>"
    end_tokens, delimiters = ("<|tool_response>",), (_QUOTE, "<|tool_call>", _CLOSING, "<tool_response|>")
    marks, escapes_strings = opening + _QUOTE + _CLOSING, False

    def for_template(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The template fails on a result that has neither a name nor its call's id, so it gets the next call's name."""
        named, names = [], list[str]()
        for message in messages:
            if message["role"] != "tool":
                names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            named.append(
                {"name": names.pop(0) if names else "unknown", **message} if message["role"] == "tool" else message
            )
        return named

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return f"{quoted(_CALL + tool.name)} {_Values.arguments(rules, tool)} {rules.literal(_CLOSING)}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.expect(_CALL)
        scanner.name_call((yield from scanner.collect("{"))[0])
        scanner.arguments("{")
        depth = 1
        while depth:
            bare, mark = yield from scanner.collect(_QUOTE, *"{}[],:")
            if mark == _QUOTE:
                yield from scanner.string_argument(_QUOTE)
            elif mark == ":":
                scanner.arguments(f"{json.dumps(bare, ensure_ascii=False) if bare else ''}: ")
            else:
                scanner.arguments(bare + mark + " " * (mark == ","))
                depth += (mark == "{") - (mark == "}")
        scanner.close_call()
        yield from scanner.expect(_CLOSING)
