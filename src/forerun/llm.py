"""The Python API."""

import warnings
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Self, Unpack

from forerun.chat.events import Finished, Output, Token
from forerun.chat.request import GenerationRequest, Message, as_prompt
from forerun.config import ADVISED, DEFAULT_MODEL, EngineConfig, EngineOptions, GenerationConfig, GenerationOptions
from forerun.errors import InputError
from forerun.runtime.build import Builder
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.model import Model

Prompt = str | Sequence[Message]
Stop = str | Sequence[str] | None

_PREFIX_GB = 0.25  # of earlier requests' caches; the latest is kept whatever its size


class Stream(Iterator[str]):
    """An answer's text, piece by piece. `output` is set once the last piece has been taken."""

    def __init__(self, events: Generator[Token | Finished, None, None]) -> None:
        self.output: Output | None = None
        self.source = "model"  # who drafted the latest piece: the name of a Source, in lower case
        self.on_thought: Callable[[str], object] | None = None  # gets each piece of the thought, which is not yielded
        self._events = events

    def __next__(self) -> str:
        for event in self._events:
            if isinstance(event, Finished):
                self.output = event.output
            else:
                self.source = event.source.name.lower()
            if event.thought and self.on_thought:
                self.on_thought(event.thought)
            if event.text:
                return event.text
        raise StopIteration

    def close(self) -> None:
        """Stops the work and frees its cache, as dropping the stream also does."""
        self._events.close()


class LLM:
    """A model from the Hugging Face hub, a folder or a GGUF file. docs/usage.md describes the arguments.

    Threads and open streams may share one: their requests then share its steps.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        quant: str | None = None,
        drafter: str = "auto",
        tree_nodes: int | None = None,
        threads: int | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        self._config = config = EngineConfig(
            model=model, quant=quant, drafter=drafter, tree_nodes=tree_nodes, threads=threads, **options
        )
        builder = Builder(config)
        self._model = loaded = Model(config, config.sampling)
        self._runner = builder.build(loaded.backend, loaded.table_name, threaded=True, prefix_gb=_PREFIX_GB)
        weakref.finalize(self, self._runner.close).atexit = False  # at exit, the runner sees to itself
        self._runner.preload()
        self._maker = JobMaker(loaded, self._runner.max_context)
        self.backend = loaded.backend.name  # "native" or "torch"

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 128,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: str | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Output:
        """Answers a list of messages, or continues a raw string."""
        return self.generate_batch([prompt], max_tokens, temperature, seed, stop, prediction=[prediction], **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int | None = 128,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: Sequence[str | None] | None = None,
        **options: Unpack[GenerationOptions],
    ) -> list[Output]:
        """Several prompts at once. Each answer is the one that `generate` gives."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one string")
        predictions = [None] * len(prompts) if prediction is None else prediction
        if isinstance(predictions, str) or len(predictions) != len(prompts):
            raise InputError("generate_batch takes a list with one prediction, or None, for each prompt")
        given = dict(max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop, **options)
        with closing(self._runner.events(self._jobs(prompts, predictions, given), tokens=False)) as events:
            outputs = {event.choice: event.output for event in events if isinstance(event, Finished)}
        return [outputs[choice] for choice in range(len(prompts))]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 128,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: str | None = None,
        **options: Unpack[GenerationOptions],
    ) -> Stream:
        """As `generate`, but yields the text as it comes."""
        given = dict(max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop, **options)
        return Stream(self._events(self._jobs([prompt], [prediction], given)))

    def close(self) -> None:
        """Stores now what the drafter has learned."""
        self._runner.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _events(self, jobs: list[Job]) -> Generator[Token | Finished, None, None]:
        yield from self._runner.events(jobs)  # as a method, so that a stream keeps its model alive

    def _jobs(self, prompts: Sequence[Prompt], predictions: Sequence[str | None], given: dict[str, Any]) -> list[Job]:
        if given["temperature"] is None:
            del given["temperature"]
        config, unset = GenerationConfig(**given), set(ADVISED) - given.keys()
        for prediction in predictions:
            if not isinstance(prediction, str | None):
                raise InputError(f"prediction must be a string, not {type(prediction).__name__}")
        if any(predictions) and self._config.drafter != "auto":
            warnings.warn("prediction has no effect: only the drafter 'auto' reads it", stacklevel=3)
        request = GenerationRequest(
            prompts=list(map(as_prompt, prompts)), config=config, unset=unset, predictions=list(predictions)
        )
        rendered = self._model.renderer.render(request)
        if rendered.unused:
            warnings.warn("the options for thinking have no effect: this model or prompt has no thought", stacklevel=3)
        return self._maker.jobs(rendered)
