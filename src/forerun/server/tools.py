"""Tool calls: telling the model of its tools, the grammar of a call, and reading calls out of an answer.

Every model writes calls in one form, that of Hermes and Qwen. One whose template has another is taught it.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from forerun.server.fields import Called, ChatBody, Function, Message
from forerun.server.grammar import json_rule
from forerun.text.template import ChatTemplate

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_CALL = re.compile(rf'{OPEN}\n{{"name": "([^"]+)", "arguments": ([^\n]*)}}\n{CLOSE}\n?')


def _written(name: str, arguments: str) -> str:
    return f'{OPEN}\n{{"name": "{name}", "arguments": {arguments}}}\n{CLOSE}'


def _lesson(tools: list[dict[str, Any]]) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return (
        f"You can call these functions:\n{listed}\n\nTo call one, write its name and its arguments like this:\n"
        f"{_written('NAME', '{...}')}\nIts result will come back between <tool_response> tags."
    )


def _knows_the_form(template: ChatTemplate) -> bool:
    source = template.source or ""
    return all(word in source for word in (OPEN, "tool_calls")) and not re.search("<function=|<arg_key>", source)


def _for_template(message: Message) -> dict[str, Any]:
    plain = message.model_dump(exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"})
    for call in plain.get("tool_calls", ()):
        with contextlib.suppress(ValueError, RecursionError):  # templates expect an object
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return plain | {"role": "system" if message.role == "developer" else message.role}


def _spelled_out(messages: list[Message]) -> Iterator[dict[str, Any]]:
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in run:
            calls = [_written(call.function.name, call.function.arguments) for call in message.tool_calls]
            content = "\n".join(filter(None, [message.content, *calls]))
            yield _for_template(message.model_copy(update={"content": content, "tool_calls": []}))


def render(template: ChatTemplate, body: ChatBody) -> str:
    tools = [tool.model_dump(exclude_unset=True) for tool in body.tools if body.functions]
    variables = body.chat_template_kwargs
    if _knows_the_form(template):
        return template.render(list(map(_for_template, body.messages)), variables=variables | {"tools": tools or None})
    messages = list(_spelled_out(body.messages))
    if tools:
        opening = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
        messages.insert(0, {"role": "system", "content": "\n\n".join([*opening, _lesson(tools)])})
    return template.render(messages, variables=variables)


def _arguments_rule(function: Function) -> str:
    return json_rule(
        {"type": "object"} | (function.parameters or {"additionalProperties": False}), strict=function.strict
    )


def grammar(body: ChatBody, tags: Mapping[str, int]) -> str:
    """Lark for an answer with tools. `tags` are the tokens that no pattern of text matches."""
    opening, closing = (f"<[{tags[tag]}]>" if tag in tags else json.dumps(tag) for tag in (OPEN, CLOSE))
    several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    calls = f"{opening} calls"
    if body.tool_choice != "auto":
        start = calls
    elif (schema := body.response_format.definition) is not None:
        start = f"{calls} | {json_rule(schema)}"
    else:
        others = ",".join(str(number) for tag, number in tags.items() if tag != OPEN)
        start = f"(TEXT? <[{others}]>)* " * bool(others) + (
            f"TEXT? ({calls})?" if OPEN in tags else "(TEXT | lead calls)?"
        )
    heads = [json.dumps(f'\n{{"name": "{function.name}", "arguments": ') for function in body.functions]
    named = " | ".join(
        f"{head} {_arguments_rule(function)}" for head, function in zip(heads, body.functions, strict=True)
    )
    rules = [
        f"start: {start}",
        "calls: call" + f' ("\\n" {opening} call)*' * several,
        f'call: ({named}) "}}\\n" {closing}',
        f"lead[lazy]: /(?s:.*)/ {json.dumps(OPEN)}",
        "TEXT: /(?s:.+)/",
    ]
    return "\n".join(rules)


class CallReader:
    """Splits an answer, piece by piece, into content and whole calls."""

    def __init__(self) -> None:
        self.count = 0
        self._held = ""

    def feed(self, piece: str) -> tuple[str, list[Called]]:
        self._held += piece
        content, calls = "", list[Called]()
        while True:
            held = self._held.removeprefix("\n") if self.count else self._held
            start = held.find(OPEN)
            if start < 0:
                tail = range(max(0, len(held) - len(OPEN)), len(held) + 1)
                start = next(at for at in tail if OPEN.startswith(held[at:]))
            content, self._held = content + held[:start], held[start:]
            if not (call := _CALL.match(self._held)):
                return content, calls
            calls.append(Called(name=call[1], arguments=call[2]))
            self._held = self._held[call.end() :]
            self.count += 1

    def finish(self) -> str:
        """What is left, such as a call that was cut off, is content."""
        return self._held
