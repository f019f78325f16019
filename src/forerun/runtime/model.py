"""A model that is ready to run: its weights on a back end, its tokenizer and its chat template."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.choice import Choice, check_backend, check_runs, choose, load_backend
from forerun.chat.defaults import Defaults
from forerun.chat.render import RenderedPrompt, Renderer, end_tokens, tokens_of
from forerun.chat.request import Prompt
from forerun.chat.template import ChatTemplate, read_template
from forerun.checkpoint.files import names_gguf
from forerun.config import LLAMA, GenerationConfig, LoadConfig, SamplingParams
from forerun.core.sampling import Constraint, Sampler, Suppressed
from forerun.drafting.tables.store import TableName
from forerun.errors import InputError, ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.templates import built_in_template
from forerun.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from forerun.chat.grammar import Vocabulary


def _checked(options: dict[str, Any], what: str, way_on: str = "") -> dict[str, Any]:
    try:
        GenerationConfig(**options)
    except InputError as error:
        raise ModelError(f"the model's {what} cannot be followed: {error}{way_on}") from None
    return options


def _defaults(checkpoint: Checkpoint, sampling: str | None, options: Mapping[str, Any]) -> Defaults:
    way_on = "; --sampling fixed leaves it out"
    advice = _checked(checkpoint.advice, "advice on sampling", way_on) if sampling == "model" else None
    if not (ollama := checkpoint.files.ollama):
        return Defaults(options=options, advice=advice)
    stops = _checked({"stop": ollama.parameters.get("stop")}, "stop strings")
    return Defaults(options={**options, **stops}, advice=advice, system=ollama.system, examples=ollama.messages)


def announce(backend: str, summary: str, choice: Choice) -> None:
    rounding = "with other drafts or batches, tokens are the same only up to rounding" * (backend == LLAMA)
    first = "; ".join(filter(None, (f"{backend} back end: {summary}", choice.why, rounding)))
    print(*filter(None, (first, choice.advice)), sep="\n", file=sys.stderr, flush=True)


class Model:
    def __init__(
        self,
        config: LoadConfig,
        sampling: str | None = None,
        defaults: Mapping[str, Any] = {},
        refresh: bool = False,
        loads: bool = True,
    ) -> None:
        """`sampling` is that option, where the user could have set it. The model's advice comes before `defaults`.

        With `refresh`, the hub is asked for its newest revision. Unless it `loads`, the weights wait for `load`.
        """
        check_backend(config, names_gguf(config.model, config.revision) or None)
        own_template = None if config.chat_template is None else read_template(Path(config.chat_template))
        self.checkpoint = checkpoint = Checkpoint(config.model, config.revision, refresh=refresh, lora=config.lora)
        check_backend(config, checkpoint.files.is_gguf, checkpoint)
        check_runs(config, checkpoint)
        self.defaults = left_out = _defaults(checkpoint, sampling, defaults)
        self.name, self.public_name = checkpoint.named.name, checkpoint.named.public_name
        self.tokenizer = tokenizer = Tokenizer(checkpoint.tokenizer_files)
        self.table_name = TableName(checkpoint.files.label, tokenizer.digest, tokenizer.core)
        source = own_template or tokenizer.chat_template or built_in_template(checkpoint, tokenizer.special.ids)
        self.template = template = ChatTemplate(source, tokenizer.named_tokens)
        self.end_ids = checkpoint.end_ids | tokenizer.end_ids | end_tokens(template, tokenizer.special)
        self.renderer = Renderer(template, tokenizer.special, self.end_ids, config.parse_special, left_out)
        self._sampling = sampling
        if checkpoint.files.ollama and not template.source:
            warnings.warn(
                f"the file of {checkpoint.files.ollama.name} holds no chat template, and no built-in one fits it; "
                "give the model's Jinja template with --chat-template FILE",
                stacklevel=3,
            )
        if loads:
            self.load(config)

    def load(self, config: LoadConfig, cpu: _native.Cpu | None = None, choice: Choice | None = None) -> None:
        """`cpu` has the threads that it shares with other models. A `choice` may have been made ahead."""
        checkpoint, sampling = self.checkpoint, self._sampling
        self.backend, choice = load_backend(config, checkpoint, choice or choose(config, checkpoint), cpu)
        self._suppressed = Suppressed(
            self._known(checkpoint.suppressed), self._known(checkpoint.suppressed | checkpoint.suppressed_at_first)
        )
        checkpoint.remember()
        if config.progress:
            announce(self.backend.name, self.backend.summary, choice)
        if config.progress and sampling and checkpoint.advice:
            listed = ", ".join(f"{name} {value!a}" for name, value in checkpoint.advice.items())
            used = "these are the defaults" if sampling == "model" else 'the sampling "model" takes that'
            print(f"the model advises {listed}; {used}", file=sys.stderr, flush=True)

    def unload(self) -> None:
        vars(self).pop("backend", None)

    def _known(self, tokens: set[int]) -> NDArray[np.intp]:
        return np.array([token for token in tokens if 0 <= token < self.backend.vocab_size], np.intp)

    def sampler(
        self, options: SamplingParams, prompt: Sequence[int], constraint: Constraint | None = None, seed_offset: int = 0
    ) -> Sampler:
        return Sampler(
            options,
            prompt,
            self.backend.vocab_size,
            constraint,
            seed_offset=seed_offset,
            on_device=self.backend.samples_on_device,
            suppressed=self._suppressed,
        )

    @cached_property
    def vocabulary(self) -> "Vocabulary":
        from forerun.chat.grammar import Vocabulary  # slow to import

        return Vocabulary(self.tokenizer, self.backend.vocab_size, self.end_ids, self.renderer.plain_tags)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.tokenize(self.renderer.prompt(prompt))

    def tokenize(self, prompt: RenderedPrompt) -> list[int]:
        return tokens_of(prompt, self.tokenizer)
