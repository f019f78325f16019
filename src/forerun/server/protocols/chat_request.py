"""The requests of OpenAI's Chat Completions and Completions, with what vLLM and llama-server add to them."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, model_validator

from forerun.chat import request as chat
from forerun.chat.request import MAX_CHOICES
from forerun.chat.tools import MAX_TOOLS, earlier_call
from forerun.config import MAX_LOGPROBS
from forerun.server.call import Call, Generate, Inspect, Json, Parsed, ReplyContext
from forerun.server.protocols.chat_reply import ChatReply, CompletionReply, ReplyOptions
from forerun.server.protocols.fields import (
    FREE_TEXT,
    MAX_MESSAGES,
    TEXT_ONLY,
    Fields,
    Items,
    Parts,
    Schema,
    check_first_question,
    joined,
)
from forerun.server.protocols.options import Constraints, FreeTextTool, Function, Options, references, tool_use

# They say who asks, or how to bill or cache it, and ask nothing of the answer.
ABOUT_THE_CALLER = frozenset(
    ["model", "user", "metadata", "safety_identifier", "service_tier", "prompt_cache_retention"]
)
_ATTACHED = "Attached media from tool result:"  # how opencode sends a result's pictures


def _one_or_more(prompt: object) -> object:
    is_one = not isinstance(prompt, list) or any(isinstance(part, int) for part in prompt)
    prompts: Any = [prompt] if is_one else prompt
    return [one["prompt_string"] if isinstance(one, dict) and [*one] == ["prompt_string"] else one for one in prompts]


RawPrompts = Annotated[Items[str | Items[StrictInt | str]], BeforeValidator(_one_or_more), Field(min_length=1)]


def raw_prompt(given: str | list[int | str]) -> chat.Prompt:
    """llama-server's clients mix texts and tokens."""
    if isinstance(given, str):
        return given
    tokens = [part for part in given if isinstance(part, int)]
    return tokens if len(tokens) == len(given) else chat.Spliced(given)


class _CalledFunction(Fields):
    harmless = frozenset(["parsed_arguments"])
    name: str
    arguments: str | Schema = ""


class _EarlierCall(Fields):
    harmless = frozenset(["index"])
    id: str = ""
    type: str = "function"
    function: _CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _as_a_function(cls, given: object) -> object:
        match given:
            case {"custom": {"name": name, **custom}, **rest} if not rest.get("function"):
                return rest | {"function": {"name": name, "arguments": {FREE_TEXT: custom.get("input", "")}}}
        return given


class _Message(Fields):
    harmless = frozenset(["parsed", "annotations"])
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts = []
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[_EarlierCall] = []
    tool_call_id: str | None = None
    function_call: _CalledFunction | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool", "function"):
            raise ValueError("a message needs a content")
        return self

    def plain(self, deferred: dict[str, str]) -> chat.Message:
        calls = [(call.id, call.function) for call in self.tool_calls] + [("", self.function_call)]
        given = {
            "name": self.name,
            "reasoning_content": self.reasoning_content
            or self.reasoning
            or chat.joined_parts(part.thinking for part in self.content),
            "tool_calls": [earlier_call(call_id, call.name, call.arguments) for call_id, call in calls if call],
            "tool_call_id": self.tool_call_id,
        }
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        content = chat.joined_parts([joined(self.content, deferred), self.refusal])
        return {"role": role, "content": content} | {name: value for name, value in given.items() if value}


class _OfferedTool(Fields):
    type: str = "function"
    function: Function | None = None
    custom: FreeTextTool | None = None
    defer_loading: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.custom:
            self.function = self.custom.function()
        if self.function:
            self.function.defer_loading |= self.defer_loading
        if self.type == "function" and not self.function:
            raise ValueError("a tool needs a function")
        return self

    def unused(self) -> list[str]:
        return super().unused() if self.function else [self.type]


class _AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_OfferedTool] = []


class _ToolChoice(_AllowedTools):
    type: Literal["function", "custom", "allowed_tools", "none", "auto", "required", "any"]
    function: Function | None = Field(None, validation_alias=AliasChoices("function", "custom"))
    allowed_tools: _AllowedTools | None = None


class NamedSchema(Fields):
    harmless = frozenset(["name", "description"])
    definition: Schema | None = Field(default=None, validation_alias="schema", serialization_alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    """The schema may stand in it, as in the Responses API, or in its json_schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.json_schema and self.json_schema.definition is not None:
            self.definition, self.strict = self.json_schema.definition, self.json_schema.strict
        if self.type == "json_object" and self.definition is None:
            self.definition = {"type": "object"}
        if (self.type == "text") != (self.definition is None):
            raise ValueError('the type "json_schema" and a schema go together')
        return self


class _Prediction(Fields):
    type: Literal["content"]
    content: Parts

    @property
    def text(self) -> str:
        """Its parts are pieces of one text."""
        return "".join(part.text or "" for part in self.content)


class _StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = True
    interval_ms: int = Field(default=0, ge=0, le=10_000)


class _Body(Options, Constraints):
    harmless = ABOUT_THE_CALLER
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    prediction: _Prediction | None = None
    prompt_cache_key: str | None = None
    cache_prompt: bool = True
    store: bool = False
    return_progress: bool = False
    timings_per_token: bool = False
    verbose: bool = False
    token_sources: bool = False

    def unmet(self) -> Iterator[str]:
        yield from super().unmet()
        yield from ["cache_prompt"] * (not self.cache_prompt) + ["store"] * self.store

    def parsed(
        self, call: Call, prompts: list[chat.Prompt], logprobs: int | None, reply: Any, **details: Any
    ) -> Parsed:
        predictions = [self.prediction.text] * len(prompts) if self.prediction else []
        details |= self.constraints(self.response_format.definition, self.response_format.strict)
        request = self.request(
            call, prompts, logprobs, n=self.n, predictions=predictions, reports_progress=self.return_progress, **details
        )
        options = ReplyOptions(
            n=self.n,
            logprobs=logprobs is not None,
            timings_per_token=self.timings_per_token,
            verbose=self.verbose,
            token_sources=self.token_sources,
            **self.stream_options.model_dump(
                include={"include_usage", "continuous_usage_stats", "include_obfuscation"}
            ),
        )
        plan = Generate(self.stream, partial(reply, options), self.stream_options.interval_ms / 1000)
        return Parsed(request, plan, self.unused(), self.prompt_cache_key)


class ChatBody(_Body):
    messages: Items[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[_OfferedTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required", "any"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Items[Function] = Field([], max_length=MAX_TOOLS)
    function_call: Literal["none", "auto"] | Function = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    modalities: list[str] = ["text"]

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message cannot both be true")
        if self.functions and self.tools:
            raise ValueError("give tools or functions, not both")
        if set(self.modalities) - {"text"}:
            raise ValueError(f"modalities: {TEXT_ONLY}")
        stand_ins = (part.stands_for for message in self.messages for part in message.content)
        check_first_question((one.role for one in self.messages), bool(self.tools or self.functions), stand_ins)
        return self

    def prompt(self) -> chat.ChatRequest:
        deferred = references([tool.function for tool in self.tools if tool.function])
        messages, finished = list[chat.Message](), self.add_generation_prompt is False
        for message in (one.plain(deferred) for one in self.messages):
            # As the user's words, these would end the round, and the template would drop its thoughts.
            if messages and messages[-1]["role"] == "tool" and message["content"].startswith(_ATTACHED):
                result = messages.pop()
                message = {**result, "content": chat.joined_parts([result["content"], message["content"]])}
            messages.append(message)
        return chat.ChatRequest(
            messages, self._tools(), self.chat_template_kwargs, finished, self.continue_final_message
        )

    def _tools(self) -> chat.ToolUse:
        if self.functions:
            if isinstance(self.function_call, Function):
                return tool_use(self.functions, "required", [self.function_call.name], parallel=False)
            return tool_use(self.functions, self.function_call, parallel=False)
        functions, choice = [tool.function for tool in self.tools if tool.function], self.tool_choice
        if isinstance(choice, str) or choice.type not in ("function", "custom", "allowed_tools"):
            mode = choice if isinstance(choice, str) else choice.type
            return tool_use(functions, mode.replace("any", "required"), parallel=self.parallel_tool_calls)
        if choice.type != "allowed_tools":
            return tool_use(functions, "required", [choice.function.name] if choice.function else [], parallel=False)
        allowed = choice.allowed_tools or choice
        names = [tool.function.name for tool in allowed.tools if tool.function]
        return tool_use(functions, allowed.mode, names, self.parallel_tool_calls)


class CompletionBody(_Body):
    prompt: RawPrompts
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int = 1
    suffix: str = ""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise ValueError(f"the prompts times n are {choices}; the limit is {MAX_CHOICES}")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise ValueError("suffix goes with prompts of text, and not with echo")
        return self

    def unmet(self) -> Iterator[str]:
        yield from super().unmet()
        yield from ["best_of"] * (self.best_of > self.n)


def parse_chat(call: Call) -> Parsed:
    body = ChatBody.parse(call.body)
    reply = partial(
        ChatReply, functions=bool(body.functions), custom={one.custom.name for one in body.tools if one.custom}
    )
    return body.parsed(call, [body.prompt()], body.top_logprobs if body.logprobs else None, reply)


def parse_completion(call: Call) -> Parsed:
    body = CompletionBody.parse(call.body)
    prompts: list[chat.Prompt] = [
        chat.Infill(str(one), body.suffix) if body.suffix else raw_prompt(one) for one in body.prompt
    ]
    scores_prompt = body.echo and body.logprobs is not None
    return body.parsed(
        call, prompts, body.logprobs, partial(CompletionReply, echo=body.echo), scores_prompt=scores_prompt
    )


def input_tokens(context: ReplyContext) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(context.prompts[0])}


def parse_count(call: Call) -> Parsed:
    return parse_chat(call)._replace(plan=Inspect(input_tokens))
