"""The options for sampling, stopping and thinking. Every protocol takes them, under any server's name for them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, create_model, model_validator
from pydantic_core import from_json

from forerun.chat import request as chat
from forerun.chat.tools import TOOL_NAME, offer, tool_of
from forerun.checkpoint.metadata import MAX_CONTEXT
from forerun.config import RANDOM_SEED, GenerationConfig
from forerun.errors import InputError
from forerun.server.call import Call
from forerun.server.errors import ApiError
from forerun.server.protocols.fields import FREE_TEXT, Fields, Items, Schema

_UNSIGNED_RANDOM_SEED = 2**32 - 1  # llama-server's clients send either
# The first that is given counts.
LIMITS = ("max_completion_tokens", "max_output_tokens", "n_predict", "num_predict", "max_tokens")
_SYNONYMS = {
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "repetition_window",
    "stop_sequences": "stop",
    "enable_thinking": "think",
    **dict.fromkeys(["thinking_budget_tokens", "reasoning_budget_tokens", "thinking_token_budget"], "thinking_budget"),
}

# The engine's options, under their own names and with their own checks. Each is None unless it is given.
if TYPE_CHECKING:

    class _EngineOptions(Fields):
        max_tokens: int | None = None
        seed: int | None = None

else:
    _declared = {one.name: (one.type | None, None) for one in fields(GenerationConfig) if one.metadata}
    _EngineOptions = create_model("EngineOptions", __base__=Fields, **_declared)


def _as_mapping(bias: object) -> object:
    """llama-server also takes pairs, and false for a token that is never to come."""
    pairs = isinstance(bias, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in bias)
    return {str(token): -100 if value is False else value for token, value in bias} if pairs else bias  # type: ignore[attr-defined]


class Thinking(Fields):
    """Anthropic's `thinking`, OpenAI's `reasoning` and OpenRouter's."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] | None = None
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: int | None = None
    max_tokens: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_one_word(cls, given: object) -> object:
        return {"enabled": given} if isinstance(given, bool) else {"effort": given} if isinstance(given, str) else given


class Options(_EngineOptions):
    stop: Any = None
    stop_token_ids: Items[int] = []
    logit_bias: Annotated[dict[str, float], BeforeValidator(_as_mapping)] = {}
    think: bool | str | None = None
    thinking: Thinking = Thinking()
    reasoning: Thinking = Thinking()

    @model_validator(mode="before")
    @classmethod
    def _under_our_names(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        if limit := next((name for name in LIMITS if given.get(name) is not None), None):
            value, other = given.pop(limit), given.pop("max_tokens", None)
            given |= {"max_tokens": value} | ({} if other in (None, value) else {"max_tokens (overridden)": other})
        for synonym, name in _SYNONYMS.items():
            if given.get(synonym) is not None and given.get(name) in (None, given[synonym]):
                given[name] = given.pop(synonym)
        return given

    def unmet(self) -> Iterator[str]:
        if not all(map(_is_token, self.logit_bias)):
            yield "logit_bias (for texts)"

    def request(
        self, call: Call, prompts: Sequence[chat.Prompt], logprobs: int | None = None, **details: Any
    ) -> chat.GenerationRequest:
        given, limit = vars(self) | self._thinking(), self.max_tokens
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        given |= {
            "max_tokens": limit if limit and limit > 0 else None,
            "stop": [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops,
            "seed": RANDOM_SEED if self.seed == _UNSIGNED_RANDOM_SEED else self.seed,
            "top_k": given["top_k"] and max(given["top_k"], 0),
            "top_p": 1e-9 if given["top_p"] == 0 else given["top_p"],  # OpenAI takes 0 for the likeliest token alone
            "repetition_window": MAX_CONTEXT if given["repetition_window"] == -1 else given["repetition_window"],
            "logit_bias": {int(at): min(max(bias, -100), 100) for at, bias in self.logit_bias.items() if _is_token(at)},
            "logprobs": logprobs,
        }
        return chat.GenerationRequest(
            prompts=prompts,
            options=GenerationConfig.given_in(given),
            spare_seed=call.spare_seed,
            prompt_only=limit == 0,
            **details,
        )

    def _thinking(self) -> dict[str, Any]:
        given, level = vars(self), self.think if isinstance(self.think, str) else None
        think, effort = None if level else self.think, given["reasoning_effort"] or level
        budget = given["thinking_budget"]
        for one in self.thinking, self.reasoning:
            think = _first(think, one.enabled, one.type and one.type != "disabled")
            effort, budget = effort or one.effort, _first(budget, one.budget_tokens, one.max_tokens)
        if effort == "none":
            think, effort = False, None
        return {"think": think, "reasoning_effort": effort, "thinking_budget": None if (budget or 0) < 0 else budget}


def _is_token(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class Function(Fields):
    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    defer_loading: bool = False

    def tool(self) -> chat.Tool:
        return tool_of(self.name, self.description, self.parameters, self.strict, self.defer_loading)


class FreeTextTool(Fields):
    """OpenAI's `custom` tool. The model is offered a function of one string, and is told of its grammar."""

    name: Annotated[str, Field(pattern=TOOL_NAME)]
    description: str = ""
    format: Schema = {}

    @property
    def _grammar(self) -> object:
        inner = self.format.get("grammar")
        return (inner if isinstance(inner, dict) else self.format).get("definition")

    def function(self) -> Function:
        text = {"type": "string", "description": "The whole input, as plain text."}
        text["description"] += f" It must follow this grammar:\n{self._grammar}" if self._grammar else ""
        parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
        return Function(name=self.name, description=self.description, parameters=parameters)

    def unmet(self) -> Iterator[str]:
        yield from ["format"] * bool(self._grammar)


def announced(functions: Sequence[Function]) -> str:
    """The text with which a message tells the model of deferred tools."""
    listed = "\n".join(json.dumps(one.tool().definition, ensure_ascii=False) for one in functions)
    return f"<additional_tools>\n{listed}\n</additional_tools>"


def references(functions: Sequence[Function]) -> dict[str, str]:
    return {one.name: announced([one]) for one in functions if one.defer_loading}


def tool_use(
    functions: Sequence[Function], mode: str = "auto", only: Sequence[str] | None = None, parallel: bool = True
) -> chat.ToolUse:
    try:
        return offer([function.tool() for function in functions], mode, only, parallel)
    except InputError as error:
        raise ApiError(400, str(error), str(error).split()[0]) from None


class Constraints(Fields):
    """llama-server's and vLLM's own ways to hold an answer to a form."""

    json_schema: Schema | None = None
    grammar: str | None = None
    structured_outputs: Schema = {}

    @model_validator(mode="before")
    @classmethod
    def _as_structured_outputs(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        rest = dict(given)
        older = {kind: rest.pop(f"guided_{kind}", None) for kind in ("json", "regex", "choice", "grammar")}
        return rest | {"structured_outputs": rest.get("structured_outputs") or older}

    @model_validator(mode="after")
    def _as_schema_or_grammar(self) -> Self:
        match self.structured_outputs:
            case {"json": dict(schema)}:
                self.json_schema = schema
            case {"json": str(text)} if isinstance(schema := from_json(text), dict):
                self.json_schema = schema
            case {"json_object": True}:
                self.json_schema = {"type": "object"}
            case {"regex": str(pattern)}:
                from llguidance import regex_to_lark  # slow to import

                self.grammar = f"start: /{regex_to_lark(pattern)}/"
            case {"choice": [_, *_] as choices}:
                self.grammar = "start: " + " | ".join(json.dumps(str(choice)) for choice in choices)
            case {"grammar": str(grammar)}:
                self.grammar = grammar
            case given if any(given.values()):
                raise ValueError("structured_outputs takes json, json_object, regex, choice or grammar")
        return self

    def constraints(self, schema: Schema | None = None, strict: bool = False) -> dict[str, Any]:
        """With the protocol's own schema, as details of a request."""
        if sum(one is not None for one in (schema, self.json_schema, self.grammar or None)) > 1:
            raise ApiError(400, "give only one of response_format, json_schema and grammar")
        return {"schema": _first(schema, self.json_schema), "strict_schema": strict, "grammar": self.grammar or None}
