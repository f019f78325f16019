"""The requests' fields. Any other is refused, and so is a value that asks for what is not implemented."""

import codecs
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from forerun.core.sampling import MAX_LOGPROBS
from forerun.server.refusal import ApiError

MAX_BODY_BYTES = 8 * 2**20
MAX_CHOICES = 128  # prompts times n
MAX_SCHEMA_DEPTH = 64
MAX_TOOLS = 128

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]


def _shallow(schema: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (value for node in level for value in (node.values() if isinstance(node, dict) else node))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"the schema is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    return schema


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


Schema = Annotated[dict[str, Any], AfterValidator(_shallow)]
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


class Called(_Echoed):
    name: str
    arguments: str


class ToolCall(_Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[ToolCall] = []
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("a message needs a content")
        return self


class Function(_Fields):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(_Fields):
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


class _Body(_Fields):
    """The engine checks the ranges of its own options."""

    max_tokens: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Any = None
    stop_token_ids: _List[int] = []
    ignore_eos: bool = False
    temperature: float = 1.0
    seed: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = {}
    response_format: ResponseFormat = ResponseFormat()
    prediction: Prediction | None = None
    draft: bool = True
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

    @property
    def choices(self) -> int:
        return self.n


class ChatBody(_Body):
    messages: _List[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: _List[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = ["text"]

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        if self.tool_choice not in ("none", "auto") and not self.functions:
            raise ValueError("tool_choice asks for a function that is not among the tools")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens:
            if self.max_tokens not in (None, self.max_completion_tokens):
                raise ValueError("max_tokens and max_completion_tokens disagree")
            self.max_tokens = self.max_completion_tokens
        return self

    @property
    def functions(self) -> list[Function]:
        """Those that the answer may call."""
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(self.tool_choice, Tool):
            return [function for function in functions if function.name == self.tool_choice.function.name]
        return functions

    @property
    def top_logprobs_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionBody(_Body):
    prompt: Annotated[_List[str | _List[int]], BeforeValidator(_listed)] = Field(min_length=1)
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.choices > MAX_CHOICES:
            raise ValueError(f"the prompts times n are {self.choices}; the limit is {MAX_CHOICES}")
        if self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported: a prompt's own tokens are not scored")
        return self

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @property
    def top_logprobs_count(self) -> int | None:
        return self.logprobs


Body = ChatBody | CompletionBody
