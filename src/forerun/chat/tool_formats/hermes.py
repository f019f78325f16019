"""Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3. A model whose template has no known form is taught this one.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from forerun.chat.request import Message, Tool, ToolUse, WrittenCall
from forerun.chat.rules import Rules, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.values import Values

_BEFORE_NAME, _AFTER_NAME, _CLOSING = '\n{"name": "', '", "arguments": ', "}\n</tool_call>"


class Hermes(ToolFormat):
    signs, opening, separator = ("<tool_call>", "arguments"), "<tool_call>", "\n"
    marks = opening + _CLOSING

    def is_in(self, template: str) -> bool:
        return super().is_in(template) and not re.search("<function=|<arg_key>|<invoke|<tool_calls>", template)

    def written(self, calls: Sequence[WrittenCall]) -> str:
        return self.separator.join(_written(*call) for call in calls)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        head = quoted(_BEFORE_NAME + tool.name + _AFTER_NAME)
        return f"{head} {Values.arguments(rules, tool)} {rules.literal(_CLOSING)}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from scanner.expect(_BEFORE_NAME)
        scanner.name_call((yield from scanner.collect(_AFTER_NAME))[0])
        yield from scanner.json_arguments()
        yield from scanner.expect(_CLOSING)


def taught(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation with its tools, calls and results spelled out in the messages' text."""
    spelled = list(_spelled_out(messages))
    if not tools:
        return spelled
    listed = "\n".join(json.dumps(tool.definition, ensure_ascii=False) for tool in tools)
    instructions = (
        f"You can call these functions:\n{listed}\n\nTo call one, write its name and its arguments like this:\n"
        f"{_written('NAME', '{...}')}\nIts result will come back between <tool_response> tags."
    )
    opening = [spelled.pop(0)["content"]] if spelled[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*opening, instructions])}, *spelled]


def _written(name: str, arguments: str) -> str:
    return Hermes.opening + _BEFORE_NAME + name + _AFTER_NAME + arguments + _CLOSING


def _spelled_out(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in map(dict, run):
            calls = [_written(**call["function"]) for call in message.pop("tool_calls", ())]
            yield message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
