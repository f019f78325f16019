"""Computing features: the model answers the examples in batches, and a drafter that drafts nothing records them."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from forerun.config import EngineConfig, SamplingParams
from forerun.core.prefixes import shared_length
from forerun.core.protocols import MAX_TOP_K, Drafter, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.tree import Tree
from forerun.heads.records import at_unit_rms
from forerun.runtime.build import Builder
from forerun.runtime.job import Job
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
class Task:
    number: int
    example: Example
    temperature: float
    first: int  # the first position worth learning from


def tasks_of(
    examples: Sequence[Example], *, again: bool, skipped: Container[int] = (), share: tuple[int, int] = (0, 1)
) -> Iterator[Task]:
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
            yield Task(number, example, temperature, min(opening, example.answer_start))
        else:
            example = prompts[(number - len(examples)) % len(prompts)]
            yield Task(number, example, _LATER_TEMPERATURE, len(example.tokens) - 1)


@dataclass
class _Features:
    states: list[NDArray[np.float16]] = field(default_factory=list)
    tops: list[TopK] = field(default_factory=list)

    def joined(self, length: int | None = None) -> tuple[NDArray[np.float16], TopK]:
        return np.concatenate(self.states)[:length], TopK.joined(self.tops).part(slice(length))


class _Collector(Drafter):
    top_k = MAX_TOP_K
    reads_prompts = True

    def __init__(self, taps: tuple[int, ...]) -> None:
        self._needs = StateNeeds(taps, every_node=True)
        self.features: dict[Request, _Features] = defaultdict(_Features)
        self.scale = 1.0

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return [Tree.root(request.tokens[-1]) for request in requests]

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        self.features[request].tops.append(top)

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        self.features[request].tops.append(top)

    def needs(self, requests: Sequence[Request]) -> StateNeeds:
        return self._needs

    def observe_states(self, request: Request, states: States, end: int) -> None:
        size = float(np.sqrt(np.square(states.values[-1, -1]).mean()))
        self.scale += (size - self.scale) / (1 if self.scale == 1 else 64)
        self.features[request].states.append(at_unit_rms(states.of(states.taps), states.values.shape[2]))

    def forget(self, request: Request) -> None:
        if not request.finish_reason:  # it was preempted, and all its positions will come again
            self.features.pop(request, None)

    def is_whole(self, request: Request) -> bool:
        """Whether it has begun its answer, and has features for all of that."""
        return bool(request.answer) and sum(map(len, self.features[request].states)) == len(request.tokens) - 1

    def snapshot(self, request: Request) -> _Features:
        return self.features[request]

    def resume(self, request: Request, snapshot: _Features, length: int) -> None:
        states, top = snapshot.joined(length)
        self.features[request] = _Features([states], [top])

    def passage(self, request: Request, task: Task) -> Passage:
        states, top = self.features.pop(request).joined()
        tokens, probabilities = np.array(request.tokens[1:], np.int32), top.probabilities.astype(np.float16)
        return Passage(task.number, task.first, task.example.answer_start, tokens, states, top.tokens, probabilities)


def collect(
    model: Model,
    tasks: Iterator[Task],
    store: FeatureStore,
    part: str,
    *,
    max_tokens: int,
    train_tokens: float = math.inf,
    deadline: float = math.inf,
    least_draftable: int = 0,
    on_progress: Callable[[int], object] = lambda train_tokens: None,
) -> None:
    """Adds to the store until the tasks end, `train_tokens` positions are added, or the `monotonic` deadline is past.

    Answers that are under way at the deadline are kept as far as they have come. It waits for the first of them, and
    until the answers have `least_draftable` tokens after their first.
    """
    backend, collector = model.backend, _Collector(store.taps)
    runner = Builder(EngineConfig(tree_nodes=1)).build(
        backend, model.table_name, prefix_gb=_KEPT_TOKENS * backend.token_bytes / 1e9, new_drafter=lambda _: collector
    )
    runner.preload()
    running: dict[Request, Task] = {}
    passages: list[Passage] = []
    added, draftable, stored_at = 0, 0, monotonic()

    def job_for(task: Task) -> Job:
        prompt = task.example.tokens.tolist()
        options = SamplingParams(temperature=task.temperature, seed=task.example.digest + task.number)
        request = Request(
            prompt,
            model.sampler(options, prompt),
            max_context=backend.max_context,
            max_tokens=1 if task.example.finished else max_tokens,
            stop_ids=model.end_ids,
        )
        running[request] = task
        return Job(request)

    def draftable_in(request: Request) -> int:
        return len(request.tokens) - 1 - running[request].example.answer_start

    wanted = takewhile(lambda _: added < train_tokens, tasks)
    for ended in runner.keep_full(map(job_for, wanted), _CACHED_TOKENS):
        begun = list(filter(collector.is_whole, running)) if monotonic() > deadline else []
        if draftable + sum(map(draftable_in, begun)) < least_draftable:
            begun = []
        for request in begun or [job.request for job in ended]:
            draftable += draftable_in(request)
            passages.append(collector.passage(request, running.pop(request)))
            added += passages[-1].train_tokens
            on_progress(passages[-1].train_tokens)
        if begun:
            break
        due = sum(len(p.tokens) for p in passages) >= _SHARD_TOKENS or monotonic() - stored_at > _SHARD_SECONDS
        if passages and due:
            store.add(part, passages, collector.scale)
            passages, stored_at = [], monotonic()
    if passages:
        store.add(part, passages, collector.scale)
