"""Several drafters answering the same prompts, step about."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import zip_longest
from time import perf_counter
from typing import Any

from forerun.core.engine import Engine
from forerun.core.request import Request
from forerun.drafters.catalog import new_engine, table_of
from forerun.drafters.table_store import load_starter
from forerun.heads.files import TrainedHeads
from forerun.job import Job
from forerun.prompts import TaskPrompt, distinct
from forerun.runtime.model import Model

BASELINE = "none"


@dataclass
class Tally:
    prompts: int = 0
    equal: int = 0  # answers whose every token is plain decoding's
    tokens: int = 0  # after the prompt's pass, as are the steps and the seconds
    steps: int = 0
    nodes: int = 0
    seconds: float = 0.0
    outside_seconds: float = 0.0  # the part of `seconds` not spent in the model's passes
    prompt_tokens: int = 0
    prompt_seconds: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})


@dataclass
class Runner:
    engine: Engine
    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))


def new_runner(model: Model, drafter: str, tree_nodes: int | None, heads: TrainedHeads | None = None) -> Runner:
    """Starts as on a fresh machine: the user's stored table may have seen these prompts."""
    engine = new_engine(model.backend, drafter, tree_nodes, model.backend.load_heads(heads) if heads else None)
    if table := table_of(engine.drafter):
        load_starter(table, model.tokenizer.digest)
    return Runner(engine)


def batches(prompts: Sequence[TaskPrompt], per_task: int | None, size: int) -> list[list[TaskPrompt]]:
    """Evenly spaced prompts, none twice. Tasks take turns, so that none has the warmer drafters."""
    tasks = defaultdict(list)
    for prompt in distinct(prompts):
        tasks[prompt.task].append(prompt)
    chosen = [task[:: max(1, len(task) // per_task)][:per_task] if per_task else task for task in tasks.values()]
    cut = [[task[start : start + size] for start in range(0, len(task), size)] for task in chosen]
    return [batch for turn in zip_longest(*cut) for batch in turn if batch]


def _timed_step(engine: Engine, requests: Sequence[Request]) -> Tally:
    """A step that carries a prompt is not counted: its time would be the prompt's, and would hide any difference."""
    before = [copy(request.stats) for request in requests]
    start = perf_counter()
    engine.step()
    tally = Tally(seconds=perf_counter() - start)
    for old, new in zip(before, (request.stats for request in requests), strict=True):
        if new.prefill_seconds > old.prefill_seconds:
            return Tally()
        if new.steps > old.steps:
            tally.steps += 1
            tally.tokens += new.decoded_tokens - old.decoded_tokens
            tally.nodes += 1 + new.drafted_tokens - old.drafted_tokens
            tally.outside_seconds = tally.seconds - (new.model_seconds - old.model_seconds)
    return tally


def race(model: Model, runners: dict[str, Runner], batch: Sequence[TaskPrompt], raw: bool, **options: Any) -> None:
    """Adds one batch to each runner's tally. The first runner's tokens are the ones to equal.

    Whoever is behind makes the next step, so that a change in the machine's speed hits all alike.
    """
    requests = {
        name: [Job(model, prompt.prompt(raw), prediction=prompt.prediction, **options).request for prompt in batch]
        for name in runners
    }
    for name, runner in runners.items():
        runner.engine.submit(*requests[name])
    while busy := [name for name, runner in runners.items() if runner.engine.busy]:
        name = min(busy, key=lambda name: sum(len(request.tokens) for request in requests[name]))
        runners[name].tallies[batch[0].task] += _timed_step(runners[name].engine, requests[name])
    for name, runner in runners.items():
        for request, first in zip(requests[name], next(iter(requests.values())), strict=True):
            stats = request.stats
            runner.tallies[batch[0].task] += Tally(
                prompts=1,
                equal=request.tokens == first.tokens,
                prompt_tokens=stats.prompt_tokens,
                prompt_seconds=stats.prefill_seconds,
            )
