"""The requests of Ollama's /api/chat and /api/generate."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from forerun.chat import request as chat
from forerun.chat.tools import MAX_TOOLS, earlier_call
from forerun.config import MAX_LOGPROBS, OLLAMA_SAMPLING
from forerun.server.call import Call, Generate, Inspect, Json, Parsed
from forerun.server.protocols.fields import (
    MAX_MESSAGES,
    TEXT_ONLY,
    Fields,
    Items,
    Schema,
    check_first_question,
    left_out,
)
from forerun.server.protocols.ollama_reply import OllamaReply, loaded, without_answer
from forerun.server.protocols.options import Function, Options, tool_use

_EMPTY_BYTES = 4096
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "thinking")} | {"developer": "system"}


class _CalledFunction(Fields):
    harmless = frozenset(["index"])
    name: str
    arguments: Schema | str = {}


class _EarlierCall(Fields):
    harmless = frozenset(["type"])
    id: str = ""
    function: _CalledFunction


class _Message(Fields):
    role: Annotated[str, AfterValidator(str.lower)]
    content: str = ""
    images: list[Any] = []
    thinking: str = ""
    tool_calls: Items[_EarlierCall] = []
    tool_name: str = ""
    tool_call_id: str = ""

    def unmet(self) -> Iterator[str]:
        yield from ["images"] * bool(self.images) + ["role"] * (self.role not in _ROLES)


class _Tool(Fields):
    harmless = frozenset(["type"])
    function: Function


class _Body(Fields):
    harmless = frozenset(["model"])
    stream: bool = True
    truncate: bool = True
    format: Literal["", "json"] | Schema = ""
    options: Options = Field(default_factory=Options)
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def parsed(self, call: Call, prompt: chat.Prompt | None, chats: bool) -> Parsed:
        """With no prompt, a client only asks for the model to be loaded."""
        options = self.options
        options.think = options.think if self.think is None else self.think
        options.max_tokens = options.max_tokens or None
        schema = {"type": "object"} if self.format == "json" else self.format or None
        logprobs, prompts = self.top_logprobs if self.logprobs else None, [] if prompt is None else [prompt]
        request = options.request(
            call, prompts, logprobs, schema=schema, strict_schema=False, customary=OLLAMA_SAMPLING
        )
        reply = partial(OllamaReply, chats, not chats and isinstance(prompt, chat.ChatRequest))
        plan = Generate(self.stream, reply) if prompts else Inspect(partial(loaded, chats))
        return Parsed(request, plan, self.unused(), truncates=self.truncate and isinstance(prompt, chat.ChatRequest))


class _ChatBody(_Body):
    messages: Items[_Message] = Field([], max_length=MAX_MESSAGES)
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        pictures = ("image" for message in self.messages if message.images)
        check_first_question((message.role for message in self.messages), bool(self.tools), pictures)
        return self


class _GenerateBody(_Body):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: Items[int] = []
    images: list[Any] = []

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.images:
            raise ValueError(TEXT_ONLY)
        if (self.system or self.context) and (self.raw or self.suffix):
            raise ValueError("system and context need the chat template, which raw and suffix skip")
        return self


def _messages(given: list[_Message]) -> list[Json]:
    """Calls need ids, which these clients seldom send. A result answers the first open call to its tool."""
    messages, unanswered, thought = [], list[Json](), ""
    for place, one in enumerate(given):
        if one.role == "thinking":  # as Continue sends a thought back, before the answer that it led to
            thought += one.content
            continue
        text = chat.joined_parts([one.content, *[left_out("image")] * len(one.images)])
        message: Json = {"role": _ROLES.get(one.role, "user"), "content": text}
        if thought := one.thinking or thought * (one.role == "assistant"):
            message["reasoning_content"], thought = thought, ""
        if one.tool_calls:
            message["tool_calls"] = [
                earlier_call(call.id or f"call_{place}_{index}", call.function.name, call.function.arguments)
                for index, call in enumerate(one.tool_calls)
            ]
            unanswered = list(message["tool_calls"])
        if one.role == "tool":
            call = next((call for call in unanswered if one.tool_name in ("", call["function"]["name"])), None)
            message["tool_call_id"] = one.tool_call_id or (unanswered.pop(unanswered.index(call))["id"] if call else "")
        messages.append(message)
    return messages


def parse_chat(call: Call) -> Parsed:
    body = _ChatBody.parse(call.body)
    if not (messages := _messages(body.messages)):
        return body.parsed(call, None, chats=True)
    continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    prompt = chat.ChatRequest(messages, tool_use([tool.function for tool in body.tools]), continues=continues)
    return body.parsed(call, prompt, chats=True)


def parse_generate(call: Call) -> Parsed:
    body = _GenerateBody.parse(call.body)
    prompt: chat.Prompt | None = body.prompt or None
    if body.suffix:
        prompt = chat.Infill(body.prompt, body.suffix)
    elif prompt and not body.raw:
        opening = [{"role": "system", "content": body.system}] if body.system else []
        prompt = chat.ChatRequest([*opening, {"role": "user", "content": body.prompt}], after=body.context)
    return body.parsed(call, prompt, chats=False)


def unloaded(call: Call, model: str) -> bytes | None:
    """The reply, if the call has no prompt. With a keep_alive of 0, that is how Ollama's clients stop a model."""
    if call.parse not in (parse_chat, parse_generate) or call.size > _EMPTY_BYTES or call.parsed().request.prompts:
        return None
    return json.dumps(without_answer(call.parse is parse_chat, model, call.created, "unload")).encode()
