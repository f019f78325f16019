"""The requests of OpenAI's Responses API."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forerun.chat import request as chat
from forerun.chat.tools import MAX_TOOLS, earlier_call
from forerun.config import MAX_LOGPROBS
from forerun.server.call import Call, Generate, Inspect, Json, Parsed, Stored
from forerun.server.errors import ApiError
from forerun.server.protocols.chat_request import ABOUT_THE_CALLER, ResponseFormat, input_tokens
from forerun.server.protocols.fields import MAX_MESSAGES, Fields, Items, Parts, joined
from forerun.server.protocols.options import Function, Options, tool_use
from forerun.server.protocols.responses_reply import ResponsesReply
from forerun.server.stored import call_id_of, not_stored

_LOGPROBS = "message.output_text.logprobs"


class _Item(Fields):
    harmless = frozenset(["status", "parsed_arguments", "caller", "phase"])
    type: Literal["message", "function_call", "function_call_output", "reasoning", "item_reference"] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: Parts = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Parts = []

    @model_validator(mode="after")
    def _has_a_role(self) -> Self:
        if self.type == "message" and not self.role:
            if self.model_fields_set != {"id"}:
                raise ValueError("a message needs a role")
            self.type = "item_reference"
        return self

    def resolved(self, stored: Mapping[str, Stored]) -> "_Item":
        if self.type != "item_reference":
            return self
        found = stored.get(call_id_of(self.id))
        for item in json.loads(found.response)["output"] if found else ():
            if item["id"] == self.id:
                return _Item.model_validate(item)
        raise not_stored("input", 400)


class _Tool(Function):
    type: str
    name: str = ""

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type == "function":
            Function(name=self.name)
        return self

    def tool(self) -> chat.Tool:
        return super().tool()._replace(deferred=False)  # no item here could tell the model of it later

    def unmet(self) -> Iterator[str]:
        yield from ["defer_loading"] * self.defer_loading

    def unused(self) -> list[str]:
        return super().unused() if self.type == "function" else [self.type]


class _ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_Tool] = []


class _Text(Fields):
    format: ResponseFormat = ResponseFormat()


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Body(Options):
    harmless = ABOUT_THE_CALLER
    input: Annotated[Items[_Item], BeforeValidator(_as_items)] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    stream: bool = False
    store: bool = True
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    truncation: str = "disabled"
    background: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    conversation: Any = None
    prompt: Any = None

    @model_validator(mode="after")
    def _needs_nothing_of_openai_s(self) -> Self:
        if self.conversation or self.prompt:
            raise ValueError("conversations and prompts stored at OpenAI are not here; use previous_response_id")
        return self

    def unmet(self) -> Iterator[str]:
        yield from super().unmet()
        yield from (f"include.{name}" for name in self.include if name != _LOGPROBS)
        yield from ["truncation"] * (self.truncation != "disabled") + ["background"] * self.background

    def items(self, stored: Mapping[str, Stored]) -> list[_Item]:
        earlier = []
        if self.previous_response_id is not None:
            if not (found := stored.get(self.previous_response_id.removeprefix("resp_"))) or not found.items:
                raise not_stored("previous_response_id", 400)
            earlier = list(map(_Item.model_validate, json.loads(found.items)))
        return earlier + [item.resolved(stored) for item in self.input]

    def tool_use(self) -> chat.ToolUse:
        functions, choice = [tool for tool in self.tools if tool.type == "function"], self.tool_choice
        if isinstance(choice, str):
            return tool_use(functions, choice, parallel=self.parallel_tool_calls)
        if choice.type == "function":
            return tool_use(functions, "required", [choice.name], parallel=False)
        names = [tool.name for tool in choice.tools if tool.type == "function"]
        return tool_use(functions, choice.mode, names, self.parallel_tool_calls)

    def echoed(self) -> Json:
        """The request's settings, as a response repeats them."""
        names = "instructions", "previous_response_id", "parallel_tool_calls", "store"
        given = self.model_dump(include={"tools", "tool_choice", "text"}, exclude_unset=True, by_alias=True)
        return {
            **{name: getattr(self, name) for name in (*names, "metadata", "truncation", "top_logprobs")},
            **{"tools": [], "tool_choice": "auto", "text": {"format": {"type": "text"}}} | given,
            "max_output_tokens": self.max_tokens,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
        }


def _messages(items: Sequence[_Item]) -> list[Json]:
    """A thought, a text and the calls after them are one turn of the assistant's."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": joined(item.content)})
        else:
            turn = messages[-1] if messages and messages[-1]["role"] == "assistant" else None
            if not turn or (item.type != "function_call" and turn["content"]):
                messages.append(turn := {"role": "assistant", "content": ""})
            if item.type == "function_call":
                turn.setdefault("tool_calls", []).append(earlier_call(item.call_id, item.name, item.arguments))
            elif item.type == "reasoning":
                earlier = turn.get("reasoning_content", "")
                turn["reasoning_content"] = chat.joined_parts([earlier, joined(item.content or item.summary)])
            else:
                turn["content"] = joined(item.content)
    return messages


def parse_response(call: Call) -> Parsed:
    body = _Body.parse(call.body)
    if len(items := body.items(call.stored)) > MAX_MESSAGES:
        raise ApiError(400, f"the conversation has {len(items)} items; the limit is {MAX_MESSAGES}", "input")
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    prompt = chat.ChatRequest(opening + _messages(items), body.tool_use(), body.chat_template_kwargs)
    logprobs, form = body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None, body.text.format
    request = body.request(
        call,
        [prompt],
        logprobs,
        schema=form.definition,
        strict_schema=form.strict,
        reports_progress=body.return_progress,
    )
    to_store = [item.model_dump_json(exclude_defaults=True) for item in items] if body.store else None
    reply = partial(ResponsesReply, body.echoed(), to_store, body.timings_per_token)
    return Parsed(request, Generate(body.stream, reply), body.unused(), body.prompt_cache_key)


def parse_input_tokens(call: Call) -> Parsed:
    return parse_response(call)._replace(plan=Inspect(input_tokens))
