"""The requests of Anthropic's Messages API."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forerun.chat import request as chat
from forerun.chat.tools import MAX_TOOLS, TOOL_NAME, earlier_call
from forerun.server.call import Call, Generate, Inspect, Json, Parsed, ReplyContext
from forerun.server.protocols.anthropic_reply import MessagesReply
from forerun.server.protocols.fields import (
    MAX_MESSAGES,
    Fields,
    Items,
    Parts,
    Schema,
    check_first_question,
    joined,
    left_out,
    listed,
    readable,
)
from forerun.server.protocols.options import Function, Options, announced, references, tool_use

# Claude Code opens its system prompt with this line. It differs in each request, so no prefix could be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:( \w+=[^;\s]*;)*")
_REMINDER = "<system-reminder>"  # which it adds to the results of tools


class _Tool(Function):
    type: str = "custom"
    name: Annotated[str, Field(pattern=TOOL_NAME)] = "unnamed"  # a set of tools has none
    parameters: Schema | None = Field(None, validation_alias="input_schema")

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if self.type == "custom" and "name" not in self.model_fields_set:
            raise ValueError("a tool needs a name")
        return self

    def unused(self) -> list[str]:
        return super().unused() if self.type == "custom" else [self.type]


def _as_known(given: object) -> object:
    """A block of any type, as one of the few that are read."""
    match given:
        case {"type": "text" | "thinking" | "redacted_thinking" | "tool_reference" | "tool_result"}:
            return given
        case {"type": "tool_use", "input": dict()}:
            return given
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return {"type": "text", "text": text}
        case {"type": "tool_addition", "tool": {"definition": definition}}:
            return {"type": "tool_addition", "definition": definition}
        case {"type": "tool_addition" | "tool_removal" as kind, "tool": {"type": "tool_reference", "name": name}}:
            return {"type": kind, "tool_name": name}
        case {"type": str(kind), "id": str(call_id), "name": str(name), **rest} if kind.endswith("tool_use"):
            arguments = rest["input"] if isinstance(rest.get("input"), dict) else {}
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        case {"type": str(kind), "tool_use_id": str(call_id), **rest} if kind.endswith("tool_result"):
            return {"type": "tool_result", "tool_use_id": call_id, "content": readable(rest.get("content"))}
        case {"type": str(kind), **rest}:
            text = "" if kind in ("image", "container_upload") else readable(rest.get("text") or rest.get("content"))
            return {"type": "text", "text": text or left_out(kind), "stands_for": "" if text else kind or "block"}
    return given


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
    definition: _Tool | None = None
    content: "_Blocks" = []
    is_error: bool = False
    stands_for: str = ""  # the type of the block that was given

    def unmet(self) -> Iterator[str]:
        yield from filter(None, [self.stands_for])

    def as_text(self, deferred: dict[str, str]) -> str:
        if self.type == "tool_removal":
            return f"The tool {self.tool_name} can no longer be called."
        if self.definition:
            return announced([self.definition]) if self.definition.type == "custom" else ""
        return self.text or deferred.get(self.tool_name, self.tool_name)


_Blocks = Annotated[Items[Annotated[_Block, BeforeValidator(_as_known)]], BeforeValidator(listed)]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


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
        stand_ins = (block.stands_for for message in self.messages for block in message.content)
        check_first_question((message.role for message in self.messages), bool(self.tools), stand_ins)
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
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        return chat.ChatRequest(messages, self._tool_use(), self.chat_template_kwargs, continues=continues)

    def _tool_use(self) -> chat.ToolUse:
        """Tools that come or go in the conversation change nothing before that place, so its prefix holds."""
        tools, choice = [tool for tool in self.tools if tool.type == "custom"], self.tool_choice
        added, removed = dict[str, _Tool](), set[str]()
        for block in (block for message in self.messages for block in message.content):
            if block.definition and block.definition.type == "custom":
                added[block.definition.name] = block.definition.model_copy(update={"defer_loading": bool(tools)})
            if block.type in ("tool_addition", "tool_removal"):
                name = block.definition.name if block.definition else block.tool_name
                removed = removed | {name} if block.type == "tool_removal" else removed - {name}
        tools = [added.pop(one.name, one).model_copy(update={"defer_loading": one.defer_loading}) for one in tools]
        tools += added.values()
        left = [tool.name for tool in tools if tool.name not in removed] if removed else None
        return tool_use(
            tools,
            "required" if choice.type in ("any", "tool") else choice.type,
            [choice.name] if choice.type == "tool" else left,
            not choice.disable_parallel_tool_use and choice.type != "tool",
        )


def _messages(role: str, turns: list[list[_Block]], deferred: dict[str, str]) -> Iterator[dict[str, Any]]:
    """A role's turns in a row are one message, but each result of a tool is one of its own."""

    def text_of(blocks: list[_Block]) -> str:
        return chat.joined_parts(block.as_text(deferred) for block in blocks)

    blocks = [block for turn in turns for block in turn]
    results = [block for block in blocks if block.type == "tool_result"]
    if role == "assistant" and 0 < len(results) < len(blocks):  # those of Anthropic's own tools lie within an answer
        for _, run in groupby(blocks, lambda block: block.type == "tool_result"):
            yield from _messages(role, [list(run)], deferred)
        return
    others = {
        "reasoning_content": chat.joined_parts(block.thinking for block in blocks),
        "tool_calls": [earlier_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
    }
    text = "\n\n".join(filter(None, map(text_of, turns)))
    # As the user's words, a reminder would end the round, and the template would drop its thoughts.
    only_reminds = results and all(one.type == "tool_result" or one.text.startswith(_REMINDER) for one in blocks)
    for result in results:
        texts = (
            "Error: " * result.is_error + text_of(result.content),
            text * bool(only_reminds and result is results[-1]),
        )
        yield {"role": "tool", "content": "\n\n".join(filter(None, texts)), "tool_call_id": result.tool_use_id}
    if not only_reminds:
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
