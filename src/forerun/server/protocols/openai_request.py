"""OpenAI's requests. A field that is not here is refused, and so is a value that asks for what is not implemented."""

import codecs
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from forerun.chat import request as chat
from forerun.config import ADVISED, MAX_LOGPROBS, GenerationConfig
from forerun.server.call import Call, Parsed
from forerun.server.errors import ApiError
from forerun.server.protocols.openai_reply import ChatReply, CompletionReply, ReplyOptions

MAX_CHOICES = 128  # prompts times n
MAX_MESSAGES = 50_000
MAX_TOOLS = 128

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    texts = [
        part.get(kind) if isinstance(part, dict) and (kind := part.get("type")) in ("text", "refusal") else None
        for part in content
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "".join(map(str, texts))


def _listed(prompt: object) -> object:
    is_one = not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int))
    return [prompt] if is_one else prompt


Schema = dict[str, Any]
Text = Annotated[str, BeforeValidator(_joined)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given


class _Echoed(_Fields):
    """Clients send answers back with whatever their library has added to them."""

    model_config = ConfigDict(extra="ignore")


class _CalledFunction(_Echoed):
    name: str
    arguments: str


class _EarlierCall(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[_EarlierCall] = []
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("a message needs a content")
        return self

    def plain(self) -> chat.Message:
        plain = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        return plain | {"role": "system" if self.role == "developer" else self.role}


class Function(_Fields):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class _OfferedTool(_Fields):
    type: Literal["function"]
    function: Function


class NamedSchema(_Fields):
    name: str | None = None
    description: str | None = None
    definition: Schema = Field(alias="schema")
    strict: bool = True  # the answer is held to the schema either way


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Prediction(_Fields):
    type: Literal["content"]
    content: Text


class StreamOptions(_Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = True


# The engine's options, under their own names and with their own checks. _Body overrides those that differ here.
if TYPE_CHECKING:
    _Options = _Fields
else:
    _options = {one.name: (one.type, one.default) for one in fields(GenerationConfig) if one.metadata}
    _Options = create_model("Options", __base__=_Fields, **_options)


class _Body(_Options):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Any = None
    stop_token_ids: _List[int] = []
    temperature: float = 1.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    response_format: ResponseFormat = ResponseFormat()
    prediction: Prediction | None = None
    # These change no answer.
    model: str | None = None
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    cache_prompt: Literal[True] = True
    store: Literal[False] = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as invalid:
            error = invalid.errors(include_input=False)[0]
        param = ".".join(map(str, error["loc"]))[:200] or None
        if error["type"] == "extra_forbidden":
            raise ApiError(400, f"the field {param} is not supported", param, "unsupported_parameter")
        raise ApiError(400, f"{param or 'the request'}: {error['msg'].removeprefix('Value error, ')}", param)

    def parsed(self, call: Call, prompts: list[chat.Prompt], logprobs: int | None, reply: Any) -> Parsed:
        given = vars(self)
        config = GenerationConfig.among(
            given,
            seed=call.spare_seed if given["seed"] is None else given["seed"],
            top_p=given["top_p"] or 1e-9,  # OpenAI takes 0 for the likeliest token alone
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=logprobs,
        )
        predictions = [self.prediction.content] * len(prompts) if self.prediction else []
        request = chat.GenerationRequest(
            prompts=prompts,
            config=config,
            unset=set(ADVISED) - self.model_fields_set,
            n=self.n,
            schema=self.response_format.definition,
            predictions=predictions,
        )
        options = ReplyOptions(n=self.n, logprobs=logprobs is not None, **vars(self.stream_options))
        return Parsed(request, self.stream, partial(reply, options), self.prompt_cache_key)


class ChatBody(_Body):
    messages: _List[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: int | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: _List[_OfferedTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _OfferedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = ["text"]

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ValueError("max_tokens and max_completion_tokens disagree")
            self.max_tokens = self.max_completion_tokens
        return self


class CompletionBody(_Body):
    prompt: Annotated[_List[str | _List[int]], BeforeValidator(_listed)] = Field(min_length=1)
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise ValueError(f"the prompts times n are {choices}; the limit is {MAX_CHOICES}")
        if self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported: a prompt's own tokens are not scored")
        return self


def parse_chat(call: Call) -> Parsed:
    body = ChatBody.parse(call.body)
    offered = [
        chat.Tool(function.name, function.parameters, function.strict, function.model_dump(exclude_unset=True))
        for function in (tool.function for tool in body.tools if body.tool_choice != "none")
    ]
    only = body.tool_choice.function.name if isinstance(body.tool_choice, _OfferedTool) else None
    tools = chat.ToolUse(offered, only, body.tool_choice not in ("none", "auto"), body.parallel_tool_calls)
    if tools.required and not tools.callable:
        raise ApiError(400, "tool_choice asks for a function that is not among the tools", "tool_choice")
    prompt = chat.ChatRequest([message.plain() for message in body.messages], tools, body.chat_template_kwargs)
    return body.parsed(call, [prompt], body.top_logprobs if body.logprobs else None, ChatReply)


def parse_completion(call: Call) -> Parsed:
    body = CompletionBody.parse(call.body)
    return body.parsed(call, list(body.prompt), body.logprobs, partial(CompletionReply, echo=body.echo))
