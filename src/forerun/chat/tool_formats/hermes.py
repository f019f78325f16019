"""Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3. A model whose template has no known form is taught this one.

<tool_call>
{"name": "f", "arguments": {"a": 1}}
</tool_call>
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from forerun.chat.request import Message, Tool, ToolUse, WrittenCall
from forerun.chat.rules import Rules, quoted
from forerun.chat.scanner import Reading, Scanner
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.values import Values

_END = "</tool_call>"


class Hermes(ToolFormat):
    signs, opening, separator = ("<tool_call>",), "<tool_call>", "\n"
    marks = opening + _END

    def is_in(self, template: str) -> bool:
        is_another = re.search("<function=|<arg_key>|<invoke|<tool_calls>", template)
        return super().is_in(template) and bool(re.search("tool_calls|arguments", template)) and not is_another

    def written(self, calls: Sequence[WrittenCall]) -> str:
        return self.separator.join(_written(*call) for call in calls)

    def shown(self, tool: Tool) -> Mapping[str, Any]:
        return tool.definition

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        arguments = f"{named_rule(rules, tool)} {Values.arguments(rules, tool)}"
        return f"{arguments} {rules.spaced('}')} {rules.optional(_END)}"

    def read_call(self, scanner: Scanner, use: ToolUse) -> Reading[None]:
        yield from read_named(scanner)
        yield from scanner.expect_spaced("}")
        yield from scanner.accept(_END, after_space=True)


def named_rule(rules: Rules, tool: Tool) -> str:
    """The start of a call's object, up to its arguments."""
    words = "{", '"name"', ":", f'"{tool.name}"', ",", '"arguments"', ":"
    return " ".join(f"{rules.lexeme(rules.space)}? {quoted(word)}" for word in words) + f" {rules.lexeme(rules.space)}?"


def read_named(scanner: Scanner) -> Reading[None]:
    """The same, and the arguments."""
    yield from scanner.expect_spaced("{", '"name"', ":", '"')
    scanner.name_call((yield from scanner.collect('"'))[0])
    yield from scanner.expect_spaced(",", '"arguments"', ":")
    yield from scanner.json_arguments()


def taught(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation with its tools, calls and results spelled out in the messages' text."""
    spelled = list(spelled_out(messages))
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
    return f'{Hermes.opening}\n{{"name": "{name}", "arguments": {arguments}}}\n{_END}'


def _with_spaces(arguments: str) -> str:
    """Clients in JavaScript take out those that the model wrote."""
    with suppress(ValueError, RecursionError):
        if json.dumps(parsed := json.loads(arguments), ensure_ascii=False, separators=(",", ":")) == arguments:
            return json.dumps(parsed, ensure_ascii=False)
    return arguments


def spelled_out(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in map(dict, run):
            calls = [
                _written(call["function"]["name"], _with_spaces(call["function"]["arguments"]))
                for call in message.pop("tool_calls", ())
            ]
            yield message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
