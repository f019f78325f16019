"""The API's keyword arguments, as an editor sees them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, TypedDict

from forerun.errors import UnknownOptionError

Stop = str | Sequence[str] | None


class EngineOptions(TypedDict, total=False):
    """EngineConfig's fields, less those that `LLM` names itself."""

    heads: str | Path | Literal[False] | None
    draft_model: str | Path | None
    mtp: bool
    revision: str | None
    converted: str
    sampling: str
    backend: str
    device: str | None
    learn: bool | None
    record: bool
    record_gb: float
    progress: bool
    chat_template: str | Path | None
    lora: str | Path | None
    parse_special: bool
    max_batch: int
    cache_gb: float | None
    cache_type: str | None
    disk_cache_gb: float | None


class TemplateOptions(TypedDict, total=False):
    """Those that change the prompt's tokens."""

    think: bool | None
    reasoning_effort: str | None
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None  # definitions, pydantic models or functions
    tool_choice: Literal["auto", "none", "required"] | str | Sequence[str]  # or the names of those to call one of
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool
    suffix: str | None


class KeywordOptions(TemplateOptions, total=False):
    """All but those that `generate` names itself."""

    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    repetition_window: int | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: bool
    stop_token_ids: Collection[int] | None
    ignore_eos: bool
    draft: bool
    thinking_budget: int | None
    response_format: Mapping[str, Any] | type | None  # a JSON schema, OpenAI's form of one, or a pydantic model
    grammar: str | None
    n: int


class GenerationOptions(KeywordOptions, total=False):
    """Every option of one prompt."""

    max_tokens: int | None
    temperature: float | None
    seed: int | None
    stop: Stop
    prediction: str | None


def check_names(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(sorted(known))}"
            raise UnknownOptionError(f"unknown option {name!r}; {advice}")
