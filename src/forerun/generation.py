"""Prompts and options in, text out: the methods that `LLM` offers."""

import warnings
import weakref
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypedDict, Unpack

from forerun.core.engine import Engine
from forerun.core.tree import Source
from forerun.drafters.auto import AutoDrafter
from forerun.errors import InputError
from forerun.job import Job, Output, Stop
from forerun.runtime.model import Model
from forerun.text.tokenizer import Prompt
from forerun.turns import Turns


class Options(TypedDict, total=False):
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    stop_token_ids: Collection[int] | None


class Stream(Iterator[str]):
    """An answer's text, piece by piece. `output` is set once the last piece has been taken."""

    def __init__(self, pieces: Generator[tuple[str, Source], None, Output]) -> None:
        self.output: Output | None = None
        self.source = "model"  # who guessed the latest piece: model, recycled, copied, predicted or heads
        self._pieces = pieces

    def __next__(self) -> str:
        try:
            text, source = next(self._pieces)
        except StopIteration as end:
            self.output = self.output or end.value
            raise StopIteration from None
        self.source = source.name.lower()
        return text

    def close(self) -> None:
        """Stops the work and frees its cache, as dropping the stream also does."""
        self._pieces.close()


class TextGenerator:
    """Threads and open streams may share one: their requests then share its steps."""

    def __init__(self, model: Model, engine: Engine) -> None:
        self._model = model
        self._engine = engine
        self._turns = Turns()
        # Python aborts if it shuts down while a daemon thread is inside a pass, so the exit takes the last turn.
        weakref.finalize(self, self._turns.take)

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = 128,
        temperature: float = 0,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: str | None = None,
        **options: Unpack[Options],
    ) -> Output:
        """Answers a list of messages, or continues a raw string."""
        return self.generate_batch([prompt], max_tokens, temperature, seed, stop, prediction=[prediction], **options)[0]

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_tokens: int | None = 128,
        temperature: float = 0,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: Sequence[str | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Output]:
        """Several prompts at once. Each answer is the one that `generate` gives."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one string")
        predictions = [None] * len(prompts) if prediction is None else prediction
        if isinstance(predictions, str) or len(predictions) != len(prompts):
            raise InputError("generate_batch takes a list with one prediction, or None, for each prompt")
        jobs = [
            self._job(prompt, expected, max_tokens=max_tokens, stop=stop, temperature=temperature, seed=seed, **options)
            for prompt, expected in zip(prompts, predictions, strict=True)
        ]
        with self._submitted(jobs):
            for job in jobs:
                while self._step(job):
                    pass
        return [job.output() for job in jobs]

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int | None = 128,
        temperature: float = 0,
        seed: int | None = None,
        stop: Stop = None,
        *,
        prediction: str | None = None,
        **options: Unpack[Options],
    ) -> Stream:
        """As `generate`, but yields the text as it comes."""
        job = self._job(
            prompt, prediction, max_tokens=max_tokens, stop=stop, temperature=temperature, seed=seed, **options
        )
        return Stream(self._pieces(job))

    def _pieces(self, job: Job) -> Generator[tuple[str, Source], None, Output]:
        sent, output = 0, None
        with self._submitted([job]):
            while output is None:
                if not self._step(job):
                    output = job.output()
                # Another thread's step may be under way; a token's source is the last thing that it records.
                for piece, source in zip(job.text.pieces[sent:], job.request.sources[sent:], strict=False):
                    sent += 1
                    if piece:
                        yield piece, Source(source)
        return output

    def _job(self, prompt: Prompt, prediction: str | None, **options: Any) -> Job:
        if prediction and not isinstance(self._engine.drafter, AutoDrafter):
            warnings.warn("prediction has no effect: only the drafter 'auto' reads it", stacklevel=3)
        return Job(self._model, prompt, prediction=prediction, **options)

    def _step(self, job: Job) -> bool:
        """Makes a step unless the job has ended, and tells whether it did."""
        with self._turns.turn():
            if job.request.finish_reason:
                return False
            self._engine.step()
            return True

    @contextmanager
    def _submitted(self, jobs: Sequence[Job]) -> Iterator[None]:
        with self._turns.turn():
            self._engine.submit(*(job.request for job in jobs))
        try:
            yield
        finally:
            for job in jobs:
                job.request.cancel()
            # The garbage collector can close a stream in the middle of a step. That step then sweeps up.
            if self._turns.free:
                with self._turns.turn():
                    self._engine.sweep()
        with self._turns.turn():
            self._after_answers()

    def _after_answers(self) -> None:
        pass
