"""Several drafters answering the same prompts, step about."""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from itertools import zip_longest
from time import perf_counter
from typing import Any

from forerun.api.schemas import read_format
from forerun.chat.request import GenerationRequest
from forerun.config import GenerationConfig
from forerun.core.request import Request
from forerun.drafting.tables.store import TableName
from forerun.prompts import TaskPrompt, distinct
from forerun.runtime.build import Builder
from forerun.runtime.job import JobMaker
from forerun.runtime.model import Model
from forerun.runtime.runner import Runner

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


class Contender:
    """It starts as on a fresh machine: the user's stored table may have seen these prompts."""

    def __init__(self, builder: Builder, model: Model, *, starter: bool = True, **options: Any) -> None:
        table = model.table_name._replace(model_label=None) if starter else TableName(None, "")
        self.runner = builder.build(model.backend, table, **options)
        self.runner.preload()
        self.tallies: dict[str, Tally] = defaultdict(Tally)


def batches(prompts: Sequence[TaskPrompt], per_task: int | None, size: int) -> list[list[TaskPrompt]]:
    """Evenly spaced prompts, none twice. Tasks take turns, so that none has the warmer drafters."""
    tasks = defaultdict(list)
    for prompt in distinct(prompts):
        tasks[prompt.task].append(prompt)
    chosen = [task[:: max(1, len(task) // per_task)][:per_task] if per_task else task for task in tasks.values()]
    cut = [[task[start : start + size] for start in range(0, len(task), size)] for task in chosen]
    return [batch for turn in zip_longest(*cut) for batch in turn if batch]


def _timed_step(runner: Runner, requests: Sequence[Request]) -> Tally:
    """A step that carries a prompt is not counted: its time would be the prompt's, and would hide any difference."""
    before = [copy(request.stats) for request in requests]
    start = perf_counter()
    runner.step()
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


def race(
    model: Model,
    contenders: dict[str, Contender],
    batch: Sequence[TaskPrompt],
    raw: bool,
    config: GenerationConfig,
    response_format: object = None,
) -> None:
    schema, strict = read_format(response_format)
    request = GenerationRequest(
        prompts=[one.prompt(raw) for one in batch],
        options=vars(config),
        schema=schema,
        strict_schema=strict,
        predictions=[one.prediction for one in batch],
    )
    race_request(model, contenders, request, batch[0].task)


def race_request(model: Model, contenders: dict[str, Contender], asked: GenerationRequest, task: str) -> None:
    """Adds one batch to each contender's tally. The first one's tokens are those to equal.

    Whoever is behind makes the next step, so that a change in the machine's speed hits all alike.
    """
    requests = {}
    for name, contender in contenders.items():
        jobs = JobMaker(model).jobs(asked)
        requests[name] = [job.request for job in jobs]
        contender.runner.submit(jobs, lambda events: None)
    while busy := [name for name, contender in contenders.items() if contender.runner.busy]:
        name = min(busy, key=lambda name: sum(len(request.tokens) for request in requests[name]))
        contenders[name].tallies[task] += _timed_step(contenders[name].runner, requests[name])
    for name, contender in contenders.items():
        for request, first in zip(requests[name], next(iter(requests.values())), strict=True):
            if request.error:
                raise request.error
            stats = request.stats
            contender.tallies[task] += Tally(
                prompts=1,
                equal=request.tokens == first.tokens,
                prompt_tokens=stats.prompt_tokens,
                prompt_seconds=stats.prefill_seconds,
            )
