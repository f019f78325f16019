"""A threaded runner's events, on an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

from forerun.chat.events import Event, Finished, Token
from forerun.runtime.job import Job
from forerun.runtime.runner import Runner, without_aborts


async def async_events(runner: Runner, jobs: Sequence[Job], *, tokens: bool) -> AsyncGenerator[Token | Finished, None]:
    """As `Runner.events`."""
    batches, loop, unfinished = asyncio.Queue[list[Event]](), asyncio.get_running_loop(), len(jobs)

    def sink(events: list[Event]) -> None:
        if wanted := [event for event in events if tokens or not isinstance(event, Token)]:
            loop.call_soon_threadsafe(batches.put_nowait, wanted)  # if the loop has closed, the error ends the jobs

    try:
        runner.submit(jobs, sink)
        while unfinished:
            for event in without_aborts(await batches.get()):
                unfinished -= isinstance(event, Finished)
                yield event
    finally:
        runner.cancel(jobs)
