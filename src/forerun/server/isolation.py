"""Where a request's work is done, so that one key's cannot hold up another's: worker processes, and shared threads.

In the server's own process, reading a large request would hold the interpreter's lock while every stream waits, and a
schema that overflows the compiler's stack would end them all. A worker can be stopped, and can die, alone.
"""

import asyncio
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

from anyio import BrokenWorkerProcess, CapacityLimiter, to_process

from forerun.runtime.confinement import CPU_SECONDS, give_way, too_complex, work_aside
from forerun.server.errors import ApiError

SMALL_BODY_BYTES = 16_384  # is read in less time than a pass takes
WORKERS = 2
_THREADS, _THREADS_FOR_A_KEY = 32, 2
_GRACE_SECONDS = 0.5  # for abandoned work to end by itself, which is cheaper than a new worker

_Result = TypeVar("_Result")


def reading_seconds(body_bytes: int) -> int:
    """Of CPU, for a request. Many small messages take a second for each megabyte, or more on a slow machine."""
    return CPU_SECONDS + 4 * (body_bytes >> 20)


class Workers:
    def __init__(self, count: int = WORKERS) -> None:
        os.environ["PYTHONSAFEPATH"] = "1"  # or a worker would import from the current folder, which may be a model's
        self._free = asyncio.Semaphore(count)
        self._tenants = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._threads = ThreadPoolExecutor(count, "aside", give_way if sys.platform == "linux" else None)

    @asynccontextmanager
    async def reserved(self, tenant: str | None) -> AsyncIterator[None]:
        """Keys take turns, and each has one worker at most."""
        async with self._tenants[tenant] if tenant else nullcontext(), self._free:
            yield

    async def run(self, work: Callable[[], _Result], cpu_seconds: int) -> _Result:
        """Reserve a worker first. That is the only limit: anyio's own would make one kind of work wait for another."""
        pickled = pickle.dumps(work)
        running: Awaitable[_Result] = to_process.run_sync(
            work_aside, pickled, cpu_seconds, cancellable=True, limiter=CapacityLimiter(1)
        )
        try:
            return await to_the_end(running, _GRACE_SECONDS)
        except BrokenWorkerProcess as error:
            if error.args:  # only a failure to start has a message
                raise ApiError(503, "the server could not start a worker process") from None
            raise ApiError(400, f"the request or its schema {too_complex(cpu_seconds)}") from None

    async def finish(self, work: Callable[[], _Result]) -> _Result:
        """For what must be done in this process, while the worker is still reserved."""
        return await to_the_end(asyncio.get_running_loop().run_in_executor(self._threads, work))


class Threads:
    """Each key has a few at a time."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, "requests")
        self._tenants = defaultdict[str | None, asyncio.Semaphore](lambda: asyncio.Semaphore(_THREADS_FOR_A_KEY))

    async def run(self, tenant: str | None, work: Callable[[], _Result]) -> _Result:
        """A thread cannot be stopped, so it counts until it ends, even if its caller is cancelled."""
        await (share := self._tenants[tenant]).acquire()
        running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        running.add_done_callback(lambda _: share.release())
        running.add_done_callback(silence)
        return await asyncio.shield(running)


def silence(work: asyncio.Future[Any]) -> None:
    """asyncio logs an error that nobody has looked at, and its message can quote the request."""
    if not work.cancelled():
        work.exception()


async def to_the_end(work: Awaitable[_Result], grace_seconds: float = CPU_SECONDS) -> _Result:
    """If its caller is cancelled, it waits a while for the work, so that the worker stays reserved meanwhile."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(silence)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            asyncio.get_running_loop().call_later(grace_seconds, task.cancel)
            await asyncio.wait([task])
