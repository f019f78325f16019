"""The requests of Anthropic's Messages API."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forerun.chat import request as chat
from forerun.chat.tools import MAX_TOOLS, earlier_call
from forerun.server.call import Call, Generate, Inspect, Json, Parsed, ReplyContext
from forerun.server.protocols.anthropic_reply import MessagesReply
from forerun.server.protocols.fields import (
    MAX_MESSAGES,
    TEXT_ONLY,
    Fields,
    Items,
    Parts,
    Schema,
    joined,
    listed,
)
from forerun.server.protocols.options import Function, Options, references, tool_use

# Claude Code opens its system prompt with this line. It differs in each request, so no prefix could be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:( \w+=[^;\s]*;)*")


class _Block(Fields):
    harmless = frozenset(["signature", "citations", "caller", "parsed_output"])
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Schema = {}
    tool_use_id: str = ""
    tool_name: str = ""
    content: "Annotated[Items[_Block], BeforeValidator(listed)]" = []
    is_error: bool = False
    source: Schema = {}

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.type == "document" and self.source.get("type") == "text":
            self.text = str(self.source.get("data", ""))
        elif self.type in ("image", "document", "container_upload"):
            raise ValueError(TEXT_ONLY)
        elif self.type not in ("text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference"):
            raise ValueError("a block must be a text, a thinking, a tool_use or a tool_result")
        return self

    def as_text(self, deferred: dict[str, str]) -> str:
        return self.text or deferred.get(self.tool_name, self.tool_name)


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(listed)]


class _Tool(Function):
    type: str = "custom"
    parameters: Schema | None = Field(None, validation_alias="input_schema")

    def unused(self) -> list[str]:
        return super().unused() if self.type == "custom" else [self.type]


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(Fields):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class _OutputConfig(Fields):
    effort: str | None = None
    format: _Format | None = None


class _Body(Options):
    harmless = frozenset(["model", "metadata", "service_tier"])
    messages: Items[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Parts = []
    stream: bool = False
    tools: Items[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="after")
    def _takes_the_effort(self) -> Self:
        vars(self)["reasoning_effort"] = self.output_config.effort or vars(self)["reasoning_effort"]
        return self

    def prompt(self) -> chat.ChatRequest:
        deferred = references(self.tools)
        system = chat.joined_parts(_BILLING_LINE.sub("", joined([part])) for part in self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += (
            one
            for role, run in groupby(self.messages, lambda message: message.role)
            for one in _messages(role, [message.content for message in run], deferred)
        )
        choice, last = self.tool_choice, messages[-1]
        tools = tool_use(
            [tool for tool in self.tools if tool.type == "custom"],
            "required" if choice.type in ("any", "tool") else choice.type,
            [choice.name] if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use and choice.type != "tool",
        )
        continues = last["role"] == "assistant" and "tool_calls" not in last
        return chat.ChatRequest(messages, tools, self.chat_template_kwargs, continues=continues)


def _messages(role: str, turns: list[list[_Block]], deferred: dict[str, str]) -> Iterator[dict[str, Any]]:
    """A role's turns in a row are one message, but each result of a tool is one of its own."""

    def text_of(blocks: list[_Block]) -> str:
        return chat.joined_parts(block.as_text(deferred) for block in blocks)

    blocks = [block for turn in turns for block in turn]
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        text = "Error: " * result.is_error + text_of(result.content)
        yield {"role": "tool", "content": text, "tool_call_id": result.tool_use_id}
    others = {
        "reasoning_content": chat.joined_parts(block.thinking for block in blocks),
        "tool_calls": [earlier_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
    }
    if len(results) < len(blocks) or not results:
        text = "\n\n".join(filter(None, map(text_of, turns)))
        yield {"role": role, "content": text} | {name: value for name, value in others.items() if value}


def parse_messages(call: Call) -> Parsed:
    body = _Body.parse(call.body)
    form = body.output_config.format or body.output_format
    request = body.request(call, [body.prompt()], schema=form and form.definition, strict_schema=False)
    return Parsed(request, Generate(body.stream, MessagesReply), body.unused())


def _count(context: ReplyContext) -> Json:
    return {"input_tokens": len(context.prompts[0])}


def parse_count_tokens(call: Call) -> Parsed:
    return parse_messages(call)._replace(plan=Inspect(_count))
