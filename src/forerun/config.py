"""Every option, declared once. The command line, `LLM`, the server and Ray fill these configs, which check themselves.

A field that has a help text is also a flag: `top_k` becomes `--top-k`, and `mtp`, which is on, `--no-mtp`.
"""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

from forerun.errors import InputError, check_integer, check_number

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MODEL_VARIABLE = "FORERUN_MODEL"
LLAMA = "llama"  # the back end on llama.cpp's library, and its extra
BACKENDS = ("auto", "native", LLAMA, "torch")
QUANTS = ("none", "q8", "q4")
HEAD_ARCHITECTURES = ("sprig", "clover", "clover2", "medusa")
PUBLISHED_DRAFTERS = ("dspark", "dflash", "dflash2", "assistant", "eagle3", "mtp")
NETWORKS = (*HEAD_ARCHITECTURES, *PUBLISHED_DRAFTERS)
CACHE_TYPES = ("f32", "f16", "q8")
DRAFTERS = ("auto", "recycling", "lookup", *NETWORKS, "none")
OLLAMA_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_window": 64}  # its defaults
RANDOM_SEED = -1  # as in llama.cpp and Ollama
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
MAX_TREE_NODES = 256
MAX_LOGPROBS = 20  # as in OpenAI's API
MAX_CANDIDATES = 256  # the same for Python, and for llama-server's clients
MAX_STOPS, MAX_STOP_CHARACTERS = 256, 1024


class AnswerTokens(int):
    """A default for `max_tokens`. Unlike a limit that a caller gives, it leaves the thought uncounted."""


@dataclass(frozen=True)
class Option:
    kind: type
    help: str = ""
    low: float = 0
    high: float = math.inf
    above_low: bool = False
    choices: tuple[str, ...] | None = None

    def check(self, name: str, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"unknown {name} {value!r}; choose from {', '.join(self.choices)}")
        if self.kind is int:
            check_integer(name, value, int(self.low), self.high)
        if self.kind is float:
            check_number(name, value, self.low, self.high, above_low=self.above_low)


def option(default: object, *description: Any, **details: Any) -> Any:
    """The default may be a function that gives it."""
    metadata = {"option": Option(*description, **details)}
    return (
        field(default_factory=default, metadata=metadata)
        if callable(default)
        else field(default=default, metadata=metadata)
    )


def default_model() -> str:
    return os.environ.get(MODEL_VARIABLE, "").strip() or DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class Config:
    def __post_init__(self) -> None:
        for one in fields(self):
            value = getattr(self, one.name)
            if one.metadata and (value is not None or one.default is not None):
                one.metadata["option"].check(one.name, value)

    @classmethod
    def among(cls, values: Mapping[str, Any], **changes: Any) -> Self:
        """From those of the values that are its fields, such as a command's arguments."""
        return cls(**{one.name: values[one.name] for one in fields(cls) if one.name in values} | changes)

    @classmethod
    def given_in(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the values that are its fields, and are not None."""
        return {one.name: values[one.name] for one in fields(cls) if values.get(one.name) is not None}


@dataclass(frozen=True, kw_only=True)
class LoadConfig(Config):
    """Which model runs, and where."""

    model: str | Path = option(
        default_model, str, "owner/name or owner/name:Q4_K_M on the hub, one of Ollama's names, a folder or a GGUF file"
    )
    revision: str | None = option(None, str, "of a model on the hub: a branch, a tag or a commit (default: main)")
    lora: str | Path | None = option(None, str, "an adapter: PEFT's folder or name on the hub, or a GGUF file")
    backend: str = option("auto", str, "auto takes a GPU if it can, else native", choices=BACKENDS)
    device: str | None = option(None, str, "cpu, or a GPU, such as cuda, cuda:1, vulkan or metal")
    quant: str | None = option(None, str, "of the native back end (default: q8; none for GGUF)", choices=QUANTS)
    cache_type: str | None = option(
        None, str, "of the KV cache; q8 halves it (default: f16, or f32 with weights of floats)", choices=CACHE_TYPES
    )
    converted: str = option(
        "auto", str, "where converted weights are kept; auto stores up to 8 GB", choices=("auto", "disk", "memory")
    )
    threads: int | None = option(None, int, "default: one for each usable core", 1, 1024)
    chat_template: str | Path | None = option(None, str, "a Jinja file, to be used in place of the model's template")
    parse_special: bool = option(False, bool, "read special tokens that are written in a message as those tokens")
    progress: bool = True


@dataclass(frozen=True, kw_only=True)
class EngineConfig(LoadConfig):
    """How it drafts, and how much it takes on."""

    drafter: str = option("auto", str, "where draft tokens come from", choices=DRAFTERS)
    # False leaves out the model's published drafter, and the heads that are installed or shipped.
    heads: str | Path | Literal[False] | None = option(
        None, str, "heads or a published drafter: a folder, a GGUF file or a name on the hub (default: found)"
    )
    draft_model: str | Path | None = option(None, str, "a small model with the same tokens, or a published drafter")
    mtp: bool = option(True, bool, "do not draft with the model's own MTP layer")
    tree_nodes: int | None = option(None, int, "fix the tree's size, root included", 1, MAX_TREE_NODES)
    # None stores only timings and the lines typed in a chat, and False not even those.
    learn: bool | None = option(None, bool, "store the draft table, from which this text can be read back")
    record: bool = option(
        False, bool, "keep the answers' features, which hold their text, for `forerun train --recorded`"
    )
    record_gb: float = option(2.0, float, "the most that is kept of those, for each key", 0, 100_000, above_low=True)
    sampling: str = option(
        "model", str, "fixed leaves out the defaults that the model advises", choices=("fixed", "model")
    )
    max_batch: int = option(32, int, "answers at once", 1, 256)
    cache_gb: float | None = option(
        None, float, "for the KV cache (default: a quarter of the memory, at most 4)", 0, 100_000, above_low=True
    )
    disk_cache_gb: float | None = option(
        None,
        float,
        "keep so much of the prompts' KV caches, and so their text, on the disk",
        0,
        100_000,
        above_low=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.record or self.disk_cache_gb) and self.learn is False:
            raise InputError(
                f"{'--record' if self.record else '--disk-cache-gb'} stores this text, which --no-learn forbids"
            )
        if self.record_gb != EngineConfig.record_gb and not self.record:
            raise InputError("--record-gb needs --record")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(EngineConfig):
    alias: str | None = option(None, str, "the model's name in replies and lists")
    think: bool = option(True, bool, "let the model think only for a request that asks it to")
    strict: bool = option(False, bool, "refuse a request that has a field which would not be used")
    max_queue: int = option(256, int, "answers that may wait", 0, 100_000)
    keep_alive: float | None = option(
        None,
        float,
        "seconds after which an idle model is unloaded; -1 is never (default: 300, if there are several)",
        -1,
        1e9,
    )
    memory_gb: float | None = option(
        None, float, "for all the models together (default: three quarters of the memory)", 0, 100_000, above_low=True
    )
    # Supervisors commonly kill after 30.
    drain_seconds: int = option(25, int, "how long open requests may go on after SIGTERM", 1, 86_400)

    def for_another(self, model: str | Path) -> Self:
        """Without the options that can suit only one model."""
        own: dict[str, Any] = dict.fromkeys(("alias", "revision", "lora", "draft_model", "chat_template"))
        return replace(self, model=model, heads=False if self.heads is False else None, **own)


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Config):
    """How each token is chosen."""

    temperature: float = option(0.0, float, "0 is greedy", 0, 100)
    seed: int | None = option(None, int, "one seed gives one text, with any drafter; -1 is random", -(2**63), 2**64 - 1)
    top_k: int = option(0, int, "sample among the K likeliest tokens; 0 is all")
    top_p: float = option(1.0, float, "sample among the likeliest tokens that make up this share", 0, 1, above_low=True)
    min_p: float = option(0.0, float, "sample among tokens at least this likely, relative to the best", 0, 1)
    repetition_penalty: float = option(1.0, float, "divides the logits of tokens already in the text", 0.01, 100)
    repetition_window: int | None = option(None, int, "the last N tokens count for that penalty (default: all)")
    presence_penalty: float = option(0.0, float, "subtracted from tokens already in the answer", -2, 2)
    frequency_penalty: float = option(0.0, float, "subtracted for each time a token is in the answer", -2, 2)
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = option(None, int, high=MAX_CANDIDATES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            check_integer("a logit_bias token", token, 0)
            check_number("a logit_bias value", bias, -100, 100)


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(SamplingParams):
    """The same, how much the model thinks, and where an answer ends."""

    max_tokens: int | None = option(None, int, low=1)  # None: where the context does
    stop: str | Sequence[str] | None = None
    stop_token_ids: Collection[int] | None = None
    ignore_eos: bool = option(False, bool)
    draft: bool = option(True, bool)
    think: bool | None = option(None, bool)  # None: if its template can
    reasoning_effort: str | None = option(None, str, choices=EFFORTS)
    thinking_budget: int | None = option(None, int)  # tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        stops = self.stop_strings
        if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
            raise InputError("stop must be a string or a list of strings, none of them empty")
        if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_CHARACTERS for text in stops):
            raise InputError(f"stop takes at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters")
        if not isinstance(self.stop_token_ids, Collection | None):
            raise InputError("stop_token_ids must be a list of token ids")
        for token in (token for token in self.stop_token_ids or () if type(token) is not int or token < 0):
            check_integer("a stop token id", token, 0)

    @property
    def stop_strings(self) -> Sequence[str]:
        return () if self.stop is None else (self.stop,) if isinstance(self.stop, str) else self.stop
