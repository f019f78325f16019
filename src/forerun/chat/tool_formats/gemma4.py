"""Gemma 4. Its values are JSON's, with bare names, no spaces, and a token around each string in place of escapes.

<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from forerun.chat.guard import new_mark
from forerun.chat.request import Message, Schema, Tool, ToolUse
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.schema import MAX_DEPTH, OF_ANY_TYPE, OF_TYPE, alternatives, keywords, values_of
from forerun.chat.tool_formats.base import RenderTurns, ToolFormat
from forerun.chat.tool_formats.outline import outlined
from forerun.chat.values import OF_EACH_TYPE, Values

_QUOTE, _CALL, _CLOSING = '<|"|>', "call:", "<tool_call|>"
_BARE_NAME = r"[^\s{}\[\],:<][^\n{}\[\],:<]*"
_HIDDEN = ("description", "type", "properties", "required", "nullable")
_SAMPLE: list[Message] = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "a", "tool_calls": [{"id": "a", "function": {"name": "a", "arguments": {}}}]},
    {"role": "tool", "content": "a", "tool_call_id": "a", "name": "a"},
]


class _Values(Values):
    def name(self, name: str) -> str:
        head = quoted(f"{name}:") if re.fullmatch(_BARE_NAME, name) else f'{self._constant(name)} ":"'
        return f'{head} " "?'

    def other_name(self, taken: Sequence[str]) -> str:
        others = f" & ~{one_of([quoted(f'{name}:') for name in taken])}" if taken else ""
        return self.rules.lexeme(f"/{_BARE_NAME}:/{others}") + ' " "?'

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
            return self._listed("{}", [f"{self.name(name)} {self._constant(one)}" for name, one in value.items()])
        if isinstance(value, list):
            return self._listed("[]", list(map(self._constant, value)))
        return quoted(json.dumps(value))

    def _listed(self, brackets: str, parts: list[str]) -> str:
        return " ".join([self.mark(brackets[0]), f" {self.mark(',')} ".join(parts), self.mark(brackets[1])])


def _speaks_and_calls(message: Message) -> bool:
    return bool(message.get("tool_calls") and isinstance(message["content"], str) and message["content"])


def _with_marked_names(node: Any, mark: str, are_names: bool = False) -> Any:
    if not isinstance(node, Mapping):
        return [_with_marked_names(one, mark) for one in node] if isinstance(node, list) else node
    return {
        name + f"{mark}<>" * (are_names and name in _HIDDEN): _with_marked_names(
            one, mark, name == "properties" and not are_names
        )
        for name, one in node.items()
    }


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

    def shown(self, tool: Tool) -> Mapping[str, Any]:
        return outlined(tool, deepest=MAX_DEPTH)

    def rendered(self, render: RenderTurns, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The first templates have two faults, which are passed by with marks that are then taken out.

        They hide a property that is named like a keyword. And they put a call's text after its result, and close the
        turn in which the model is to go on.
        """
        mark, texts = new_mark(), list[str]()

        def moved(message: Message) -> Message:
            if not _speaks_and_calls(message):
                return message
            first, *others = message["tool_calls"]
            function = {**first["function"], "name": f"{mark}<{len(texts)}>{first['function']['name']}"}
            texts.append(message["content"].strip())
            return {**message, "content": "", "tool_calls": [{**first, "function": function}, *others]}

        if any(map(_speaks_and_calls, messages)) and render(_SAMPLE, {}).rstrip().endswith("<turn|>"):
            messages = list(map(moved, messages))
        text = render(messages, {**variables, "tools": _with_marked_names(variables.get("tools"), mark)})
        opening = re.escape(self.opening + _CALL)
        text = re.sub(rf"({opening}){mark}<(\d+)>", lambda found: texts[int(found[2])] + found[1], text)
        return re.sub(rf"{mark}<\d*>", "", text)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return f"{quoted(_CALL + tool.name)} {_Values.arguments(rules, tool)} {rules.optional(_CLOSING)}"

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
                scanner.arguments(f"{json.dumps(bare.lstrip(), ensure_ascii=False) if bare.strip() else ''}: ")
            else:
                scanner.arguments(bare.strip() + mark + " " * (mark == ","))
                depth += (mark == "{") - (mark == "}")
        scanner.close_call()
        yield from scanner.accept(_CLOSING, after_space=True)
