"""Fitting a conversation to a chat template, so that the template neither refuses a message nor leaves one out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from itertools import groupby
from typing import Any

from forerun.chat.guard import new_mark
from forerun.chat.request import ChatRequest, Message, WrittenCall
from forerun.chat.template import ChatTemplate, plain_messages
from forerun.chat.tool_formats import HERMES, format_of
from forerun.chat.tool_formats.base import ToolFormat
from forerun.chat.tool_formats.hermes import spelled_out, taught
from forerun.config import EFFORTS
from forerun.errors import ForerunError, InputError

_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # each template reads one of them
# Some templates must be told that there are none.
_NO_TOOLS: tuple[dict[str, Any], ...] = {}, {"tools": []}, {"functions": "[]"}
_SAMPLE, _NO_WORDS = "a2f9c41e", "..."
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


class Fit(IntEnum):
    """How far a conversation is changed. Each is tried if the template has failed on the one before."""

    USUAL = 0
    BARE_TOOLS = 1  # their schemas are told in words
    PLAIN_TURNS = 2  # also, there are only questions and answers, in turn


def _with_bare_schema(definition: Mapping[str, Any]) -> Mapping[str, Any]:
    schema = json.dumps(definition.get("parameters") or {}, ensure_ascii=False)
    description = f"{definition.get('description') or ''} Its arguments: {schema}".lstrip()
    return {**_SAMPLE_TOOL, "name": definition["name"], "description": description}


def _without_stray_results(messages: Sequence[Message]) -> Iterator[Message]:
    """A result whose call is gone, as after a summary, becomes the user's words."""
    is_awaited = False
    for message in messages:
        if message["role"] != "tool":
            is_awaited = bool(message.get("tool_calls"))
        yield from spelled_out([message]) if message["role"] == "tool" and not is_awaited else [message]


class ConversationFitter:
    """It learns what a template can show by trying it on samples."""

    def __init__(self, template: ChatTemplate) -> None:
        source, tools = template.source or "", [{"type": "function", "function": _SAMPLE_TOOL}]
        self._template, self._takes_parts, self._needs_thought, self._spells_calls = template, False, False, False
        self._thought_as_part = "[THINK]" in source and "reasoning_content" not in source
        self._no_tools: dict[str, Any] = {}
        self.format: ToolFormat = HERMES
        self._no_tools = next((none for none in _NO_TOOLS if self._shows("user*", **none)), {})
        self._takes_parts = not self._shows("user*")
        known = self._shows("user*")  # of any other, nothing can be learned
        self._takes_parts &= known
        self._needs_thought = known and not self._shows("user assistant user*")
        self._first_system = not known or self._shows("system* user")
        self._system_needs_question = known and not self._shows("system* user assistant")  # Mistral's older ones
        self._later_system = not known or self._shows("system* system* user assistant system* user")
        self._alternates = known and not self._shows("user* user*")
        self._needs_question = known and not self._shows("system* assistant" if self._first_system else "assistant*")
        self._needs_call = not self._shows("user assistant tool*")
        # Those that it takes, if it knows any.
        self.efforts = [
            one for one in EFFORTS if "reasoning_effort" in source and self._shows("user*", reasoning_effort=one)
        ]
        own = format_of(source)
        self.teaches = not (own and self._shows("user", tools=tools))
        self.format = HERMES if self.teaches or not own else own
        self._spells_calls = not self.teaches and not self._shows_calls(tools)

    def fitted(self, chat: ChatRequest, fit: Fit = Fit.USUAL) -> ChatRequest:
        messages: Sequence[Message] = list(map(self._with_thought, plain_messages(chat.messages)))
        variables, is_plain = self._no_tools | dict(chat.variables), fit is Fit.PLAIN_TURNS
        if chat.tools and (self.teaches or (fit and self.format is HERMES)):
            messages = taught(self._without_later_systems(messages), chat.tools.shown)
        elif chat.tools:
            shown = [
                _with_bare_schema(tool.definition) if fit else self.format.shown(tool) for tool in chat.tools.shown
            ]
            variables["tools"] = [{"type": "function", "function": one} for one in shown] or variables.get("tools")
            messages = list(spelled_out(messages)) if is_plain else self._with_own_calls(messages)
        messages = self._without_systems(messages, is_plain)
        if self._needs_question and all(message["role"] != "user" for message in messages):
            at = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
            messages = [*messages[:at], {"role": "user", "content": _NO_WORDS}, *messages[at:]]
        if self._alternates or is_plain:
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
        text = self.format.rendered(
            lambda turns, variables: self._template.render(turns, finished=finished, variables=variables),
            list(map(self._in_parts, messages)),
            chat.variables,
        )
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

    def _with_own_calls(self, messages: Sequence[Message]) -> Sequence[Message]:
        messages = self._without_later_systems(messages)
        return self.format.for_template(
            [
                {**one, "tool_calls": list(map(_with_objects, one["tool_calls"]))} if "tool_calls" in one else one
                for one in (_without_stray_results(messages) if self._needs_call else messages)
            ]
        )

    def _without_later_systems(self, messages: Sequence[Message]) -> Sequence[Message]:
        """One after a result joins that. As the user's words it would end the round, and its thoughts would go."""
        joined: list[Message] = []
        for message in messages:
            if message["role"] == "system" and not self._later_system and joined and joined[-1]["role"] == "tool":
                joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
            else:
                joined.append(message)
        return joined

    def _with_thought(self, message: Message) -> Message:
        thought = next(filter(None, map(message.get, _THOUGHT_FIELDS)), None)
        return {**message, **dict.fromkeys(_THOUGHT_FIELDS, thought)} if isinstance(thought, str) else message

    def _in_parts(self, message: Message) -> Message:
        thought = message.get("thinking") if self._thought_as_part else None
        if not (thought or self._takes_parts):
            return message
        parts = [{"type": "thinking", "thinking": thought}] * bool(thought)
        return {**message, "content": [*parts, {"type": "text", "text": message["content"]}]}

    def _without_systems(self, messages: Sequence[Message], is_plain: bool) -> Sequence[Message]:
        """Those that cannot be shown join the first, or become the user's words."""
        first = self._first_system and not (self._system_needs_question and messages[-1]["role"] != "user")
        if (first := first and not is_plain) and self._later_system:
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
                yield {"role": due, "content": _NO_WORDS}
            *earlier, last = run
            yield _with_text(last, "\n\n".join(message["content"] for message in earlier))
            due = "assistant" if role == "user" else "user"
