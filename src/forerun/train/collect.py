"""Computing features: the model answers the examples in batches, and a drafter that never guesses takes notes."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from forerun.core.budget import FixedBudget
from forerun.core.engine import MAX_BATCH, Engine
from forerun.core.prefixes import PrefixCache, shared_length
from forerun.core.protocols import MAX_TOP_K, Drafter, TopK
from forerun.core.request import Request, promised_tokens
from forerun.core.sampling import Floats, Sampling
from forerun.core.tree import Tree
from forerun.runtime.model import Model
from forerun.train.examples import Example
from forerun.train.features import FeatureStore, Passage

_SHARD_TOKENS = 16_384
_SHARD_SECONDS = 60  # the most work that a kill can undo
_CACHED_TOKENS = 16_000  # with this many in use, or promised, no more examples are started
_KEPT_TOKENS = 2000  # of ended examples, so that the chat template's opening is computed once
_FIRST_TEMPERATURES = (0, 0.6, 0.8)  # a prompt's first answer has one of these
_LATER_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Job:
    number: int
    example: Example
    temperature: float
    first: int  # the first position worth learning from


def jobs_of(
    examples: Sequence[Example], *, again: bool, skipped: Container[int] = (), share: tuple[int, int] = (0, 1)
) -> Iterator[Job]:
    """Every example once and then, if `again`, further sampled answers to the prompts, without end.

    `share` is this process's index, and the number of processes.
    """
    # The chat template's opening is the same every time, and teaches nothing.
    opening = min(shared_length(examples[0].tokens, example.tokens[:-1]) for example in examples)
    prompts = [example for example in examples if again and not example.finished]
    for number in count(*share):
        if number >= len(examples) and not prompts:
            return
        if number in skipped:
            continue
        if number < len(examples):
            example = examples[number]
            temperature = _FIRST_TEMPERATURES[example.digest % len(_FIRST_TEMPERATURES)]
            yield Job(number, example, temperature, min(opening, example.answer_start))
        else:
            example = prompts[(number - len(examples)) % len(prompts)]
            yield Job(number, example, _LATER_TEMPERATURE, len(example.tokens) - 1)


@dataclass
class _Notes:
    states: list[NDArray[np.float16]] = field(default_factory=list)
    tops: list[TopK] = field(default_factory=list)

    def joined(self, length: int | None = None) -> tuple[NDArray[np.float16], TopK]:
        top = TopK(*(np.concatenate(column)[:length] for column in zip(*self.tops, strict=True)))
        return np.concatenate(self.states)[:length], top


class _Recorder(Drafter):
    top_k = MAX_TOP_K
    reads_prompts = reads_states = True

    def __init__(self) -> None:
        self.notes: dict[Request, _Notes] = {}
        self.scale = 1.0

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return [Tree.root(request.tokens[-1]) for request in requests]

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        self.notes[request].tops.append(top)

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        self.notes[request].tops.append(top)

    def observe_states(self, request: Request, states: Floats) -> None:
        sizes = np.sqrt(np.square(states).mean(axis=1, keepdims=True) + 1e-12)
        self.scale += (float(sizes[-1, 0]) - self.scale) / (1 if self.scale == 1 else 64)
        self.notes[request].states.append((states / sizes).astype(np.float16))

    def snapshot(self, request: Request) -> _Notes:
        return self.notes[request]

    def resume(self, request: Request, snapshot: _Notes, length: int) -> None:
        states, top = snapshot.joined(length)
        self.notes[request] = _Notes([states], [top])

    def passage(self, request: Request, job: Job) -> Passage:
        states, top = self.notes.pop(request).joined()
        tokens, probabilities = np.array(request.tokens[1:], np.int32), top.probabilities.astype(np.float16)
        return Passage(job.number, job.first, job.example.answer_start, tokens, states, top.tokens, probabilities)


def collect(
    model: Model,
    jobs: Iterator[Job],
    store: FeatureStore,
    part: str,
    *,
    max_tokens: int,
    train_tokens: float = math.inf,
    deadline: float = math.inf,
    on_progress: Callable[[int], object] = lambda train_tokens: None,
) -> None:
    """Adds to the store until the jobs end, `train_tokens` positions are added, or the `monotonic` deadline is past.

    Answers that are under way at the deadline are kept as far as they have come; it waits for the first of them.
    """
    backend, recorder = model.backend, _Recorder()
    engine = Engine(backend, recorder, FixedBudget(1))
    engine.scheduler.prefixes = PrefixCache(_KEPT_TOKENS)
    running: dict[Request, Job] = {}
    passages: list[Passage] = []
    added, stored_at = 0, monotonic()

    def start(job: Job) -> None:
        request = Request(
            job.example.tokens.tolist(),
            Sampling(temperature=job.temperature, seed=job.example.digest + job.number),
            vocab_size=backend.vocab_size,
            max_context=backend.max_context,
            max_tokens=1 if job.example.finished else max_tokens,
            stop_ids=model.end_ids,
        )
        running[request], recorder.notes[request] = job, _Notes()
        engine.submit(request)

    while True:
        while (
            added < train_tokens
            and len(running) < MAX_BATCH
            and promised_tokens(running) < _CACHED_TOKENS
            and (job := next(jobs, None))
        ):
            start(job)
        ended = [request for request in engine.step() if request.finish_reason]
        begun = [request for request in running if request.answer] if monotonic() > deadline else []
        for request in begun or ended:
            passages.append(recorder.passage(request, running.pop(request)))
            added += passages[-1].train_tokens
            on_progress(passages[-1].train_tokens)
        over = bool(begun) or not (running or (ended and added < train_tokens))
        due = sum(len(p.tokens) for p in passages) >= _SHARD_TOKENS or monotonic() - stored_at > _SHARD_SECONDS
        if passages and (over or due):
            store.add(part, passages, recorder.scale)
            passages, stored_at = [], monotonic()
        if over:
            return
