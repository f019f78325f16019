"""LFM2. Its calls are a list of Python's, whose values may be spelled as in Python or as in JSON.

<|tool_call_start|>[f(a=1, b="text"), g(c=True)]<|tool_call_end|>
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from forerun.chat.request import Tool, ToolUse, WrittenCall
from forerun.chat.rules import Rules, one_of, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.schema import keywords, values_of
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.tool_formats.literals import read_bracketed
from forerun.chat.values import Member, Values, object_members

_END = "<|tool_call_end|>"
_BARE_NAME = r"""[^\s"'{}\[\](),:=<][^\n"'{}\[\](),:=<]*"""
_LEAVES = {
    "string": [rf"/{quote}([^{quote}\\]|\\(?s:.))*{quote}/" for quote in "\"'"],
    "boolean": list(map(quoted, ("True", "False", "true", "false"))),
    "null": list(map(quoted, ("None", "null"))),
}


def _keyword(name: str) -> str:
    return f"{name if re.fullmatch(_BARE_NAME, name) else json.dumps(name, ensure_ascii=False)}="


class _Values(Values):
    def name(self, name: str) -> str:
        single = [f"""{quoted(f"'{name}':")} " "?"""] * (not re.search(r"['\\]", name))
        return self.rules.lexeme(one_of([super().name(name), *single]))

    def other_name(self, taken: Sequence[str]) -> str:
        others = f" & ~{one_of(list(map(self.name, taken)))}" if taken else ""
        return one_of([super().other_name(taken), self.rules.lexeme(rf"/'[^'\\]*': ?/{others}")])

    def leaf(self, node: Any) -> str:
        """One with a pattern or a length is held to JSON's spelling."""
        if isinstance(node, dict) and keywords(node) == {"type"} and str(node["type"]) in _LEAVES:
            return one_of(_LEAVES[node["type"]])
        listed = (values_of(node) or ()) if isinstance(node, dict) else ()
        in_python = [quoted(repr(one)) for one in listed if one is None or isinstance(one, bool | str)]
        in_python = [one for one in in_python if "\\" not in one]
        return one_of([super().leaf(node), *in_python])


class Pythonic(ToolFormat):
    signs, opening = ("List of tools: ",), "<|tool_call_start|>"
    marks = opening + _END
    delimiters = tuple(f"<|tool_{part}_{side}|>" for part in ("call", "list", "response") for side in ("start", "end"))

    def written(self, calls: Sequence[WrittenCall]) -> str:
        def spelled(value: Any) -> str:
            return str(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)

        listed = (
            f"{name}({', '.join(_keyword(key) + spelled(value) for key, value in json.loads(arguments).items())})"
            for name, arguments in calls
        )
        return f"{self.opening}[{', '.join(listed)}]{_END}"

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        values = _Values(rules, tool.parameters or {}, strict=tool.strict)
        declared, others = object_members(values, tool)
        heads = {name: quoted(_keyword(name)) for name in declared}
        members = [Member(f"{heads[name]} {values.rule(one)}", needed) for name, (one, needed) in declared.items()]
        other = None
        if others is not False:
            taken = f" & ~{one_of(list(heads.values()))}" * bool(heads)
            other = f"{rules.lexeme(f'/{_BARE_NAME}=/{taken}')} {values.rule(others)}"
        listed = f"{values.mark('(')} {values.any_order(members, other, values.mark(','))} {values.mark(')')}"
        return f"{rules.lexeme(rules.space)}? {quoted(tool.name)} {listed}"

    def calls_rule(self, rules: Rules, use: ToolUse) -> str:
        return f"{self.call_list_rule(rules, use)} {rules.optional(_END)}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.expect_spaced("[")
        while True:
            head = yield from scanner.expect(*(f"{tool.name}(" for tool in use.callable), after_space=True)
            scanner.name_call(head[:-1])
            yield from read_bracketed(scanner, "{")
            scanner.close_call()
            if (yield from scanner.expect(",", "]", after_space=True)) == "]":
                yield from scanner.accept(_END, after_space=True)
                return
            scanner.open_call("")
