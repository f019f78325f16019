"""A loaded model, and the ways to ask it."""

import copy
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, nullcontext
from dataclasses import fields
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, Unpack

from forerun.api.call import ApiCall
from forerun.api.completed import as_completed
from forerun.api.options import EngineOptions, GenerationOptions, KeywordOptions, Stop, TemplateOptions, check_names
from forerun.api.streams import AsyncStream, Stream
from forerun.api.translate import request_of
from forerun.chat.events import Finished, Output, Token
from forerun.chat.request import Message
from forerun.config import AnswerTokens, EngineConfig, default_model
from forerun.errors import ForerunError, InputError
from forerun.progress import progress_bar
from forerun.runtime.build import Builder
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.model import Model
from forerun.text.core import Core

Prompt = str | Sequence[Message] | Sequence[int]

_PREFIX_GB = 0.25  # of earlier requests' caches; the latest is kept whatever its size
_MAX_TOKENS = AnswerTokens(128)


class LLM:
    """A model from the Hugging Face hub, Ollama, a folder or a GGUF file. docs/python.md describes the arguments.

    Threads, tasks and open streams may share one: their requests then share its steps.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        quant: str | None = None,
        drafter: str = "auto",
        tree_nodes: int | None = None,
        threads: int | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        check_names(options, [field.name for field in fields(EngineConfig)])
        options.setdefault("sampling", "fixed")
        model = default_model() if model is None else model
        self._config = config = EngineConfig(
            model=model, quant=quant, drafter=drafter, tree_nodes=tree_nodes, threads=threads, **options
        )
        builder = Builder(config)
        self._model = loaded = Model(config, config.sampling)
        self._runner = builder.build(loaded.backend, loaded.table_name, threaded=True, prefix_gb=_PREFIX_GB)
        weakref.finalize(self, self._runner.close).atexit = False  # at exit, the runner sees to itself
        self._runner.preload()
        self._maker = JobMaker(loaded, self._runner.max_context)
        self.backend = loaded.backend.name  # "native", "llama" or "torch"
        self.max_context = self._runner.max_context  # tokens of a prompt and its answer

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = _MAX_TOKENS,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: str | None = None,
        **options: Unpack[KeywordOptions],
    ) -> Output:
        """Answers a list of messages, or continues a string or a list of token ids."""
        given = dict(max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop, **options)
        call = self._call(prompt, given | {"prediction": prediction})
        return call.only_output(self._ends(call.jobs(self._maker), False))

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int | None = _MAX_TOKENS,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: Sequence[str | None] | None = None,
        per_prompt: Sequence[GenerationOptions] | None = None,
        progress: bool | None = None,
        **options: Unpack[KeywordOptions],
    ) -> list[Output]:
        """Several prompts at once. Each answer is the one that `generate` gives.

        `per_prompt` has options for each, which come before the shared ones. By default only a terminal gets a bar.
        """
        shared = dict(max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop, **options)
        call = ApiCall.of_batch(self._model, prompts, shared, prediction, per_prompt, self._config.drafter)
        jobs = call.jobs(self._maker)
        call.warn()
        outputs = call.outputs(self._ends(jobs, progress))
        call.warn()
        return outputs

    def generate_as_completed(
        self, prompts: Iterable[Prompt], **options: Unpack[GenerationOptions]
    ) -> Generator[tuple[int, Output | ForerunError], None, None]:
        """Yields each prompt's index with its answer, or with its own error, as soon as that is there.

        Prompts are taken only as there is room for them. Closing it stops the work.
        """
        if isinstance(prompts, str):
            raise InputError("generate_as_completed takes several prompts, not one string")
        self._call("a" if options.get("suffix") else [], options)  # an option's fault is no one prompt's
        return as_completed(self._runner, self._maker, partial(self._call, options=options), prompts)

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = _MAX_TOKENS,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: str | None = None,
        **options: Unpack[KeywordOptions],
    ) -> Stream:
        """As `generate`, but yields the text as it comes."""
        given = dict(max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop, **options)
        call = self._call(prompt, given | {"prediction": prediction})
        jobs = call.jobs(self._maker)
        call.warn()
        return Stream(self._events(jobs), call.choices, partial(call.only_output, depth=1))

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Output:
        """`generate`, without holding up the event loop. Cancelling it stops the work."""
        call = self._call(prompt, options)
        ends = [event async for event in self._async_events(call, tokens=False) if isinstance(event, Finished)]
        return call.only_output(ends)

    async def agenerate_batch(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int | None = _MAX_TOKENS,
        temperature: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: Sequence[str | None] | None = None,
        per_prompt: Sequence[GenerationOptions] | None = None,
        progress: bool | None = None,
        **options: Unpack[KeywordOptions],
    ) -> list[Output]:
        """The same for `generate_batch`."""
        shared = dict(max_tokens=max_tokens, temperature=temperature, seed=seed, stop=stop, **options)
        call = ApiCall.of_batch(self._model, prompts, shared, prediction, per_prompt, self._config.drafter)
        with self._counting(call.choices, progress) as counted:
            outputs = call.outputs([counted(event) async for event in self._async_events(call, tokens=False)])
        call.warn()
        return outputs

    def astream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> AsyncStream:
        """`stream`, for `async for`."""
        call = self._call(prompt, options)
        return AsyncStream(self._async_events(call, tokens=True), call.choices, partial(call.only_output, depth=1))

    def tokenize(self, prompt: Prompt, **options: Unpack[TemplateOptions]) -> list[int]:
        """The ids that the model would be given for this prompt, however long it is."""
        check_names(options, TemplateOptions.__annotations__)
        rendered = self._model.renderer.render(request_of(prompt, options), with_grammars=False)
        return self._model.tokenize(rendered.prompts[0])

    @cached_property
    def tokenizer(self) -> Core:
        """A copy of the model's, so changing it changes no answer."""
        return copy.deepcopy(self._model.tokenizer.core)

    def close(self) -> None:
        """Stores now what is to be stored: with `learn=True`, the draft table."""
        self._runner.save()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, prompt: Prompt, options: Mapping[str, Any]) -> ApiCall:
        return ApiCall(self._model, [prompt], [{"max_tokens": _MAX_TOKENS, **options}], self._config.drafter)

    @contextmanager
    def _counting(self, answers: int, progress: bool | None) -> Iterator[Callable[[Token | Finished], Finished]]:
        """Yields a function that counts an answer's end, and returns it."""

        def counted(end: Token | Finished) -> Finished:
            assert isinstance(end, Finished)
            if bar is not None:
                bar.update()
            return end

        hidden = progress is False or not (progress or self._config.progress)  # even a hidden bar starts a thread
        options: dict[str, Any] = {"total": answers, "unit": "answer", "leave": False} | (
            {"disable": False} if progress else {}
        )
        with nullcontext() if hidden else progress_bar("Answering", logged=False, **options) as bar:
            yield counted

    def _ends(self, jobs: list[Job], progress: bool | None) -> list[Finished]:
        with closing(self._runner.events(jobs, tokens=False)) as events, self._counting(len(jobs), progress) as counted:
            return list(map(counted, events))

    # These are methods, so that a stream keeps its model alive.
    def _events(self, jobs: list[Job]) -> Generator[Token | Finished, None, None]:
        yield from self._runner.events(jobs)

    async def _async_events(self, call: ApiCall, *, tokens: bool) -> AsyncGenerator[Token | Finished, None]:
        import asyncio  # slow to import

        from forerun.runtime.awaiting import async_events

        jobs = await asyncio.to_thread(call.jobs, self._maker)
        call.warn()
        async with aclosing(async_events(self._runner, jobs, tokens=tokens)) as events:
            async for event in events:
                yield event
