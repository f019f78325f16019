"""Fitting a conversation to a chat template, so that the template neither refuses a message nor leaves one out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from forerun.chat.guard import new_mark
from forerun.chat.request import ChatRequest, Message, Tool, WrittenCall
from forerun.chat.template import ChatTemplate, plain_messages
from forerun.chat.tool_formats import HERMES, format_of
from forerun.chat.tool_formats.hermes import taught
from forerun.errors import ForerunError, InputError

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
# Some templates must be told that there are none.
_NO_TOOLS: tuple[dict[str, Any], ...] = {}, {"tools": []}, {"functions": "[]"}
_SAMPLE = "a2f9c41e"
_SAMPLE_TOOL = {"name": _SAMPLE, "description": "a", "parameters": {"type": "object", "properties": {}}}


def _with_objects(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates expect a call's arguments as an object, which those of a call that was cut off are not."""
    text = call["function"]["arguments"]
    arguments = {"arguments": text}
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text.strip() or "{}"), dict):
            # An escape in the text may be half a character.
            arguments = json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(parsed, ensure_ascii=False)))
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_text(message: Message, text: str) -> Message:
    return {**message, "content": "\n\n".join(filter(None, [text, message["content"]]))}


class ConversationFitter:
    """It learns what a template can show by trying it on samples."""

    def __init__(self, template: ChatTemplate) -> None:
        source, tools = template.source or "", [{"type": "function", "function": _SAMPLE_TOOL}]
        self._template, self._takes_parts, self._needs_thought, self._spells_calls = template, False, False, False
        self._thought_as_part = "[THINK]" in source and "reasoning_content" not in source
        self._no_tools: dict[str, Any] = {}
        self._no_tools = next((none for none in _NO_TOOLS if self._shows("user*", **none)), {})
        self._takes_parts = not self._shows("user*")
        known = self._shows("user*")  # of any other, nothing can be learned
        self._takes_parts &= known
        self._needs_thought = known and not self._shows("user assistant user*")
        self._first_system = not known or self._shows("system* user")
        self._system_needs_question = known and not self._shows("system* user assistant")  # Mistral's older ones
        self._later_system = not known or self._shows("system* system* user assistant system* user")
        self._alternates = known and not self._shows("user* user*")
        own = format_of(source)
        self.teaches = not (own and self._shows("user", tools=tools))
        self.format = HERMES if self.teaches or not own else own
        self._spells_calls = not self.teaches and not self._shows_calls(tools)

    def fitted(self, chat: ChatRequest, *, teach: bool = False) -> ChatRequest:
        """With `teach`, the tools are spelled out even for a template that knows them."""
        messages: Sequence[Message] = list(map(self._with_thought, plain_messages(chat.messages)))
        variables = self._no_tools | dict(chat.variables)
        if chat.tools and (teach or self.teaches):
            messages = taught(messages, chat.tools.shown)
        elif chat.tools:
            messages = self.format.for_template(
                [
                    {**one, "tool_calls": list(map(_with_objects, one["tool_calls"]))} if "tool_calls" in one else one
                    for one in messages
                ]
            )
            tools = [{"type": "function", "function": self._definition(tool)} for tool in chat.tools.shown]
            variables["tools"] = tools or variables.get("tools")
        messages = self._without_systems(messages)
        if self._alternates:
            messages = list(self._alternating(messages))
        return replace(chat, messages=messages, variables=variables)

    def render(self, chat: ChatRequest) -> str:
        """One that has been fitted. Some templates need a list of parts for a content, or an empty thought."""
        messages, end = list(chat.messages), new_mark()
        if self._spells_calls and chat.tools:  # only now, as their marks would be taken for a message's text before
            messages = list(map(self._with_calls_in_text, messages))
        if chat.continues:
            messages[-1] = {**messages[-1], "content": messages[-1]["content"] + end}
        if self._needs_thought:
            messages = [{"reasoning_content": "", **one} if one["role"] == "assistant" else one for one in messages]
        finished = chat.finished or chat.continues
        text = self._template.render(list(map(self._in_parts, messages)), finished=finished, variables=chat.variables)
        if chat.continues and end not in text:
            raise InputError("the model's chat template does not show the last message, so it cannot be continued")
        return text[: text.rindex(end)] if chat.continues else text

    def _shows(self, roles: str, **variables: Any) -> bool:
        """Whether the texts of the roles with a star come out or, if there is none, a tool does."""
        messages = [{"role": role.rstrip("*"), "content": _SAMPLE if "*" in role else "a"} for role in roles.split()]
        with suppress(ForerunError):
            text = self.render(ChatRequest(messages, variables=self._no_tools | variables))
            return text.count(_SAMPLE) >= max(roles.count("*"), 1)
        return False

    def _shows_calls(self, tools: list[dict[str, Any]]) -> bool:
        call = {"id": "a" * 9, "type": "function", "function": {"name": _SAMPLE, "arguments": {"a": _SAMPLE[::-1]}}}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        with suppress(ForerunError):
            return _SAMPLE[::-1] in self.render(ChatRequest(messages, variables={"tools": tools}))
        return True

    def _with_calls_in_text(self, message: Message) -> Message:
        calls = [
            WrittenCall(call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False))
            for call in message.get("tool_calls") or ()
        ]
        text = self.format.written(calls) if calls else ""
        return {**message, "content": self.format.separator.join(filter(None, [message["content"], text]))}

    def _definition(self, tool: Tool) -> Mapping[str, Any]:
        if self.format is HERMES:
            return tool.definition
        return {"name": tool.name, "description": "", "parameters": _SAMPLE_TOOL["parameters"], **tool.definition}

    def _with_thought(self, message: Message) -> Message:
        thought = next(filter(None, map(message.get, _THOUGHT_FIELDS)), None)
        return {**message, **dict.fromkeys(_THOUGHT_FIELDS, thought)} if isinstance(thought, str) else message

    def _in_parts(self, message: Message) -> Message:
        thought = message.get("thinking") if self._thought_as_part else None
        if not (thought or self._takes_parts):
            return message
        parts = [{"type": "thinking", "thinking": thought}] * bool(thought)
        return {**message, "content": [*parts, {"type": "text", "text": message["content"]}]}

    def _without_systems(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Those that cannot be shown join the first, or become the user's words."""
        first = self._first_system and not (self._system_needs_question and messages[-1]["role"] != "user")
        if first and self._later_system:
            return messages
        count = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
        opening = "\n\n".join(message["content"] for message in messages[:count])
        rest = [{**one, "role": "user"} if one["role"] == "system" else one for one in messages[count:]]
        if not count:
            return rest
        if first:
            return [{**messages[0], "content": opening}, *rest]
        if rest and rest[0]["role"] == "user":
            return [_with_text(rest[0], opening), *rest[1:]]
        return [{"role": "user", "content": opening}, *rest]

    def _alternating(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Such templates count only the user's turns and the assistant's plain ones, and begin with the user's."""
        due = "user"
        for (role, calls), run in groupby(messages, lambda one: (one["role"], bool(one.get("tool_calls")))):
            if calls or role not in ("user", "assistant"):
                yield from run
                continue
            if role != due:
                yield {"role": due, "content": "..."}
            *earlier, last = run
            yield _with_text(last, "\n\n".join(message["content"] for message in earlier))
            due = "assistant" if role == "user" else "user"
