"""Any number of prompts, each answered or refused by itself."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from forerun.api.call import ApiCall
from forerun.chat.events import Aborted, Event, Finished, Output
from forerun.errors import ForerunError, InputError
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.runner import Runner


class _Running(NamedTuple):
    call: ApiCall
    jobs: list[Job]
    ends: list[Finished]


def as_completed(
    runner: Runner, maker: JobMaker, call_for: Callable[[Any], ApiCall], prompts: Iterable[Any]
) -> Generator[tuple[int, Output | ForerunError], None, None]:
    running, arrived, cohort = dict[int, _Running](), SimpleQueue[tuple[int, Finished | Aborted]](), object()

    def sink(index: int, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Finished | Aborted):
                arrived.put((index, event))

    def ended(leaving: int) -> Generator[tuple[int, Output | ForerunError], None, None]:
        while len(running) > leaving or not arrived.empty():
            index, end = runner.next_event(arrived)
            if not (one := running.get(index)):
                continue
            if isinstance(end, Aborted):
                if not isinstance(end.error, InputError):
                    raise end.error or ForerunError("the answer was cancelled")
                runner.cancel(running.pop(index).jobs)
                yield index, end.error
                continue
            one.ends.append(end)
            if len(one.ends) == len(one.jobs):
                yield index, running.pop(index).call.only_output(one.ends, depth=1)

    try:
        for index, prompt in enumerate(prompts):
            try:
                jobs = (call := call_for(prompt)).jobs(maker)
            except ForerunError as error:
                yield index, error
                continue
            for job in jobs:
                job.request.cohort = cohort  # so that no prompt is slowed for another's answer
            running[index] = _Running(call, jobs, [])
            runner.submit(jobs, partial(sink, index))
            yield from ended(runner.engine.scheduler.limits.max_batch)
        yield from ended(0)
    finally:
        runner.cancel([job for one in running.values() for job in one.jobs])
