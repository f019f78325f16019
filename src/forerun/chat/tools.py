"""Tool calls: telling the model of its tools, the grammar of a call, and reading calls out of an answer.

Every model writes calls in one form, that of Hermes and Qwen. One whose template has another is taught it.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from forerun.chat.request import ChatRequest, Message, Schema, Tool, ToolCall, ToolUse
from forerun.chat.schema import json_rule

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_CALL = re.compile(rf'{OPEN}\n{{"name": "([^"]+)", "arguments": ([^\n]*)}}\n{CLOSE}\n?')


def _written(name: str, arguments: str) -> str:
    return f'{OPEN}\n{{"name": "{name}", "arguments": {arguments}}}\n{CLOSE}'


def _instructions(tools: Sequence[Tool]) -> str:
    listed = "\n".join(json.dumps(tool.definition, ensure_ascii=False) for tool in tools)
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, write its name and its arguments like this:\n"
        f"{_written('NAME', '{...}')}\nIts result will come back between <tool_response> tags."
    )


def _knows_the_form(template: str) -> bool:
    return OPEN in template and "tool_calls" in template and not re.search("<function=|<arg_key>", template)


def _with_objects(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates expect a call's arguments as an object."""
    with contextlib.suppress(ValueError, RecursionError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call


def _spelled_out(messages: Sequence[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in map(dict, run):
            calls = [_written(**call["function"]) for call in message.pop("tool_calls", ())]
            yield message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def for_template(chat: ChatRequest, template: str) -> ChatRequest:
    """The conversation with its tools, calls and results where this template will show them."""
    if not chat.tools:
        return chat
    offered = chat.tools.offered
    messages: list[Message]
    if _knows_the_form(template):
        messages = [
            {**one, "tool_calls": list(map(_with_objects, one["tool_calls"]))} if "tool_calls" in one else one
            for one in chat.messages
        ]
        tools = [{"type": "function", "function": tool.definition} for tool in offered]
        return replace(chat, messages=messages, variables={**chat.variables, "tools": tools or None})
    messages = list(_spelled_out(chat.messages))
    if offered:
        opening = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([*opening, _instructions(offered)])})
    return replace(chat, messages=messages)


def _arguments_rule(tool: Tool) -> str:
    return json_rule({"type": "object", **(tool.parameters or {"additionalProperties": False})}, strict=tool.strict)


def grammar(use: ToolUse, schema: Schema | None, tags: Mapping[str, int]) -> str:
    """Lark for an answer with tools. `tags` are the tokens that no pattern of text matches."""
    opening, closing = (f"<[{tags[tag]}]>" if tag in tags else json.dumps(tag) for tag in (OPEN, CLOSE))
    several = use.parallel and not use.only
    calls = f"{opening} calls"
    if use.required:
        start = calls
    elif schema is not None:
        start = f"{calls} | {json_rule(schema)}"
    else:
        others = ",".join(str(number) for tag, number in tags.items() if tag != OPEN)
        start = f"(TEXT? <[{others}]>)* " * bool(others) + (
            f"TEXT? ({calls})?" if OPEN in tags else "(TEXT | lead calls)?"
        )
    heads = [json.dumps(f'\n{{"name": "{tool.name}", "arguments": ') for tool in use.callable]
    named = " | ".join(f"{head} {_arguments_rule(tool)}" for head, tool in zip(heads, use.callable, strict=True))
    rules = [
        f"start: {start}",
        "calls: call" + f' ("\\n" {opening} call)*' * several,
        f'call: ({named}) "}}\\n" {closing}',
        f"lead[lazy]: /(?s:.*)/ {json.dumps(OPEN)}",
        "TEXT: /(?s:.+)/",
    ]
    return "\n".join(rules)


class ToolCallParser:
    """Splits an answer, piece by piece, into content and whole calls."""

    def __init__(self) -> None:
        self.count = 0
        self._held = ""

    def feed(self, piece: str) -> tuple[str, list[ToolCall]]:
        self._held += piece
        content, calls = "", list[ToolCall]()
        while True:
            held = self._held.removeprefix("\n") if self.count else self._held
            start = held.find(OPEN)
            if start < 0:
                tail = range(max(0, len(held) - len(OPEN)), len(held) + 1)
                start = next(at for at in tail if OPEN.startswith(held[at:]))
            content, self._held = content + held[:start], held[start:]
            if not (call := _CALL.match(self._held)):
                return content, calls
            calls.append(ToolCall(call[1], call[2]))
            self._held = self._held[call.end() :]
            self.count += 1

    def finish(self) -> str:
        """What is left, such as a call that was cut off, is content."""
        return self._held
