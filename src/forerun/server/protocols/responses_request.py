"""The requests of OpenAI's Responses API."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from forerun.chat import request as chat
from forerun.chat.tools import MAX_TOOLS
from forerun.config import MAX_LOGPROBS
from forerun.server.call import Call, Generate, Inspect, Json, Parsed, Stored
from forerun.server.errors import ApiError
from forerun.server.protocols.chat_request import ABOUT_THE_CALLER, ResponseFormat, input_tokens
from forerun.server.protocols.fields import MAX_MESSAGES, Fields, Items, check_first_question
from forerun.server.protocols.options import Function, Options, tool_use
from forerun.server.protocols.responses_items import Conversation, Input, Item, Tool, full_name
from forerun.server.protocols.responses_reply import ResponsesReply
from forerun.server.stored import not_stored

_LOGPROBS = "message.output_text.logprobs"


class _ToolChoice(Fields):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool] = []


class _Text(Fields):
    format: ResponseFormat = ResponseFormat()


class _Body(Options):
    harmless = ABOUT_THE_CALLER
    input: Input = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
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
        roles = [item.role for item in self.input] + ["assistant"] * bool(self.previous_response_id)
        check_first_question(roles, bool(self.tools), (part.stands_for for item in self.input for part in item.content))
        return self

    def unmet(self) -> Iterator[str]:
        yield from super().unmet()
        yield from (f"include.{name}" for name in self.include if name != _LOGPROBS)
        yield from ["truncation"] * (self.truncation not in ("auto", "disabled")) + ["background"] * self.background

    def items(self, stored: Mapping[str, Stored]) -> list[Item]:
        earlier = []
        if self.previous_response_id is not None:
            if not (found := stored.get(self.previous_response_id.removeprefix("resp_"))) or not found.items:
                raise not_stored("previous_response_id", 400)
            earlier = list(map(Item.model_validate, json.loads(found.items)))
        return earlier + [item.resolved(stored) for item in self.input]

    def tool_use(self, functions: Sequence[Function]) -> chat.ToolUse:
        choice = self.tool_choice
        if len(functions) > MAX_TOOLS:
            raise ApiError(400, f"the request has {len(functions)} tools in all; the limit is {MAX_TOOLS}", "tools")
        if isinstance(choice, str):
            return tool_use(functions, choice, parallel=self.parallel_tool_calls)
        if choice.type != "allowed_tools":
            return tool_use(functions, "required", [full_name(choice.namespace, choice.name)], parallel=False)
        names = [function.name for tool in choice.tools for function, _ in tool.functions()]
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


def parse_response(call: Call) -> Parsed:
    body = _Body.parse(call.body)
    if len(items := body.items(call.stored)) > MAX_MESSAGES:
        raise ApiError(400, f"the conversation has {len(items)} items; the limit is {MAX_MESSAGES}", "input")
    opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
    conversation = Conversation(body.tools, items)
    tools = body.tool_use(conversation.functions)
    prompt = chat.ChatRequest(opening + conversation.messages, tools, body.chat_template_kwargs)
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
    reply = partial(ResponsesReply, body.echoed(), conversation.callees, to_store, body.timings_per_token)
    unused = body.unused() + [f"input.{item.name}" for item in items if item.type == "left_out"]
    return Parsed(request, Generate(body.stream, reply), unused, body.prompt_cache_key, body.truncation == "auto")


def parse_input_tokens(call: Call) -> Parsed:
    return parse_response(call)._replace(plan=Inspect(input_tokens), truncates=False)
