"""Jobs go in, events come out. Only the thread that steps touches the engine: all others leave it a message."""

import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from forerun.chat.events import Aborted, Event, Finished, Progress, Token
from forerun.core.engine import Engine
from forerun.core.request import Request
from forerun.drafting.tables.store import TableStore
from forerun.errors import ForerunError
from forerun.runtime.cost_store import CostStore
from forerun.runtime.disk_cache.store import DiskPrefixes
from forerun.runtime.job import Job
from forerun.runtime.recorder import FeatureRecorder
from forerun.runtime.tenants import Loaded, Tenants
from forerun.runtime.turns import Turns

Sink = Callable[[list[Event]], object]  # called on the thread that steps, so it must not wait for anything

_Arrival = TypeVar("_Arrival")
_POLL_SECONDS = 0.001  # while every job waits for its grammar, its table or the disk


def without_aborts(events: Iterable[Event]) -> Iterator[Token | Finished]:
    """Raises the error of a job that was aborted, and leaves out reports of progress."""
    for event in events:
        if isinstance(event, Aborted):
            raise event.error or ForerunError("the answer was cancelled")
        if not isinstance(event, Progress):
            yield event


class Runner:
    """Its caller steps it. A job's error ends that job alone."""

    turns: Turns | None = None  # that a threaded one takes with others

    def __init__(
        self,
        engine: Engine,
        tenants: Tenants | None,
        max_context: int,
        cost_store: CostStore | None,
        recorder: FeatureRecorder | None = None,
        disk: DiskPrefixes | None = None,
    ) -> None:
        self.engine, self.max_context, self._tenants = engine, max_context, tenants
        self._cost_store, self._recorder, self._disk = cost_store, recorder, disk
        self._inbox: deque[Callable[[], object]] = deque()
        self._submitted: deque[tuple[Sequence[Job], Sink]] = deque()
        self._wake = SimpleQueue[None]()
        self._live: dict[Request, tuple[Job, Sink]] = {}
        self._start()

    def _start(self) -> None:
        """For a runner that steps by itself."""

    @property
    def busy(self) -> bool:
        return bool(self._live or self._submitted or self._inbox)

    @property
    def alive(self) -> bool:
        return True

    def preload(self, tenant: Hashable = None) -> TableStore | None:
        """Reads a tenant's table now, before any job, and not when its first one comes."""
        return self._tenants.preload(tenant).store if self._tenants else None

    def submit(self, jobs: Sequence[Job], sink: Sink) -> None:
        """The jobs are one tenant's."""
        if jobs:
            self._submitted.append((jobs, sink))
            self._wake.put(None)

    def cancel(self, jobs: Sequence[Job]) -> None:
        if unfinished := [job.request for job in jobs if not job.request.finish_reason]:
            self._post(partial(self._end, unfinished, None))

    def step(self) -> None:
        """Reads the messages, makes a pass, and sends its events."""
        stepped = []
        try:
            while not self._wake.empty():
                self._await_message(0)
            while self._submitted or self._inbox:  # a job comes before any message about it
                self._accept(*self._submitted.popleft()) if self._submitted else self._inbox.popleft()()
            stepped = self.engine.step()
            self._report(stepped)
            if self._recorder:
                self._recorder.save_if_due()
        except BaseException as error:  # outside any one job's work, so none can be trusted
            self._end(list(self._live), error)
            if not isinstance(error, Exception):
                raise
        if self._live and not stepped:
            self._await_message(_POLL_SECONDS)

    def events(self, jobs: Sequence[Job], *, tokens: bool = True) -> Generator[Token | Finished, None, None]:
        """Runs the jobs, and raises the first error among them. Closing this cancels them."""
        arrived = SimpleQueue[Event]()

        def sink(events: list[Event]) -> None:
            for event in events:
                if tokens or not isinstance(event, Token):
                    arrived.put(event)

        try:
            self.submit(jobs, sink)
            unfinished = len(jobs)
            while unfinished:
                for event in without_aborts([self.next_event(arrived)]):
                    unfinished -= isinstance(event, Finished)
                    yield event
        finally:
            self.cancel(jobs)

    def keep_full(self, jobs: Iterator[Job], cache_tokens: int) -> Iterator[list[Job]]:
        """Steps through any number of jobs, and yields those that each step ends.

        The next is started while the batch has room, and the answers under way cannot outgrow `cache_tokens`.
        """
        running: list[Job] = []
        while True:
            while (
                len(running) < self.engine.scheduler.limits.max_batch
                and sum(len(job.request.tokens) + job.request.room for job in running) < cache_tokens
                and (job := next(jobs, None))
            ):
                running.append(job)
                self.submit([job], lambda events: None)
            if not running:
                return
            self.step()
            ended = [job for job in running if job.request.finish_reason]
            running = [job for job in running if not job.request.finish_reason]
            for job in ended:
                if job.request.error:
                    raise job.request.error
            yield ended

    def save(self) -> None:
        """Stores what the drafters and the budget have learned, and the prefixes that wait. Any thread may call it."""
        if self._tenants:
            self._tenants.save()
        if self._cost_store:
            self._cost_store.save()
        if self._recorder:
            self._recorder.save()
        if self._disk:
            self._disk.writer.flush()

    def close(self) -> None:
        self.save()

    def next_event(self, arrived: SimpleQueue[_Arrival]) -> _Arrival:
        """Waits for what a sink puts there."""
        while arrived.empty():
            self.step()
        return arrived.get()

    def _post(self, message: Callable[[], object]) -> None:
        """It takes no lock, so an interrupt cannot leave one held, and a finalizer may call it."""
        self._inbox.append(message)
        self._wake.put(None)

    def _await_message(self, seconds: float) -> None:
        with suppress(Empty):
            self._wake.get(timeout=seconds)

    def _accept(self, jobs: Sequence[Job], sink: Sink) -> None:
        requests = [job.request for job in jobs]
        self._live |= {job.request: (job, sink) for job in jobs}

        def start(loaded: Future[Loaded] | None) -> None:
            if error := loaded and loaded.exception():
                self._end(requests, error)
            elif loaded:
                for request in requests:
                    request.stats.drafters = loaded.result().sources.names if request.drafts else ()
            self.engine.scheduler.submit(*requests)

        loading = self._tenants.acquire(requests[0].tenant, len(jobs)) if self._tenants else None
        if loading and not loading.done():
            loading.add_done_callback(lambda loaded: self._post(partial(start, loaded)))
        else:
            start(loading)

    def _end(self, requests: Iterable[Request], error: BaseException | None) -> None:
        requests = [request for request in requests if request in self._live]
        for request in requests:
            request.fail(error) if error else request.cancel()
        self.engine.scheduler.sweep()
        self._report(requests)

    def _report(self, requests: Sequence[Request]) -> None:
        by_sink: dict[Sink, list[Job]] = defaultdict(list)
        for job, sink in map(self._live.__getitem__, requests):
            by_sink[sink].append(job)
        for sink, jobs in by_sink.items():
            try:
                if events := [event for job in jobs for event in job.events()]:
                    sink(events)
            except Exception as error:  # its caller must not be left waiting
                jobs = [job for job, own in self._live.values() if own is sink]
                self._abort(jobs, sink, error)
                self.engine.scheduler.sweep()
            for request in (job.request for job in jobs if job.request.finish_reason):
                del self._live[request]
                if request.error:
                    traceback.clear_frames(request.error.__traceback__)  # they hold caches
                if self._tenants:
                    self._tenants.release(request.tenant)
                    self._tenants.save_if_due()

    def _abort(self, jobs: Sequence[Job], sink: Sink, error: BaseException) -> None:
        for job in jobs:
            job.request.fail(error)
        with suppress(Exception):
            sink([job.aborted() for job in jobs])
