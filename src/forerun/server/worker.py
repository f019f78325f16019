"""The thread that steps the engine. It never waits for a client: it only leaves word that there is news."""

import logging
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from time import monotonic

from forerun.core.engine import Engine
from forerun.core.request import Request
from forerun.errors import ForerunError, InputError
from forerun.job import Job, Output
from forerun.server.metrics import Metrics
from forerun.server.refusal import ApiError

_log = logging.getLogger("forerun")


def failure(error: BaseException) -> ApiError:
    """Logs where an unforeseen error arose, but not its message, which could quote a prompt."""
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, ForerunError):
        return ApiError(500, str(error))
    _log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return ApiError(
        500, "the server is out of memory" if isinstance(error, MemoryError) else "the server failed; see its log"
    )


@dataclass(eq=False)
class Ticket:
    """The jobs of one call."""

    jobs: Sequence[Job]
    notify: Callable[[], object]
    streams: bool  # whether every step is news
    arrived: float
    outputs: dict[Job, Output] = field(default_factory=dict)
    error: ApiError | None = None

    def cancel(self) -> None:
        for job in self.jobs:
            job.request.cancel()


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics, between_answers: Callable[[], None]) -> None:
        self._engine, self._metrics, self._between_answers = engine, metrics, between_answers
        self._inbox: SimpleQueue[Ticket | None] = SimpleQueue()
        self._live: dict[Request, tuple[Job, Ticket]] = {}
        self._unanswered: set[Request] = set()  # that have no token yet
        self._submitted = self._ended = 0  # one thread writes each
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        return self._submitted - self._ended

    def submit(self, ticket: Ticket) -> None:
        self._submitted += len(ticket.jobs)
        self._inbox.put(ticket)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_tickets():
            try:
                self._engine.sweep()
                self._report(self._engine.step())
            except Exception as error:  # outside any one request's work, so none can be trusted
                for request in self._live:
                    request.error, request.finish_reason = error, "cancelled"
                self._report([])

    def _take_tickets(self) -> bool:
        """Waits for one if there is nothing else to do. False means stop."""
        while not (self._live and self._inbox.empty()):
            if (ticket := self._inbox.get()) is None:
                return False
            self._live |= {job.request: (job, ticket) for job in ticket.jobs}
            self._unanswered.update(job.request for job in ticket.jobs)
            self._engine.submit(*(job.request for job in ticket.jobs))
        return True

    def _report(self, stepped: list[Request]) -> None:
        news = set()
        for request in stepped:
            ticket = self._live[request][1]
            if request.sources and request in self._unanswered:
                self._unanswered.remove(request)
                self._metrics.first_token.observe(monotonic() - ticket.arrived)
            if request.sources and ticket.streams:
                news.add(ticket)
        ended = [request for request in self._live if request.finish_reason]
        if ended:
            self._engine.sweep()  # of those that were cancelled since the step
        news.update(map(self._end, ended))
        for ticket in news:
            ticket.notify()
        if ended:
            self._between_answers()

    def _end(self, request: Request) -> Ticket:
        job, ticket = self._live.pop(request)
        self._unanswered.discard(request)
        self._ended += 1
        self._metrics.record(request)
        stats = request.stats
        _log.info(
            "%s: %d + %d tokens, %d cached; %.1f tokens/s, %.2f tokens/step",
            "failed" if request.error else request.finish_reason,
            *(
                stats.prompt_tokens,
                len(request.sources),
                stats.cached_tokens,
                stats.tokens_per_second,
                stats.tokens_per_step,
            ),
        )
        if request.error:
            ticket.error = failure(request.error)
            request.error.__traceback__ = None  # its frames hold caches
        elif request.finish_reason != "cancelled":
            ticket.outputs[job] = job.output()
        return ticket
