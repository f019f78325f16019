"""One model on one runner, answering calls."""

import asyncio
import io
import json
import logging
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from typing import TypeVar

from prometheus_client import Metric

from forerun import _native
from forerun.backends.choice import Choice
from forerun.backends.native.cpu import new_cpu
from forerun.chat.events import Aborted, Event, Finished, Progress, Token
from forerun.chat.request import ChatRequest
from forerun.config import ServerConfig
from forerun.core.request import Request
from forerun.errors import ContextError, ForerunError, InputError, ModelLostError
from forerun.runtime.build import Builder, spare_gb
from forerun.runtime.confinement import STACK_BYTES
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.model import Model
from forerun.runtime.runner import without_aborts
from forerun.runtime.turns import Turns
from forerun.server.about import about_model
from forerun.server.call import Call, Generate, Inspect, Part, Ping, ReplyContext, Unused
from forerun.server.errors import ApiError, check_unused, failure, queue_is_full, refusal
from forerun.server.inspection import Inspector, do_again
from forerun.server.isolation import SMALL_BODY_BYTES, Threads, Workers, reading_seconds
from forerun.server.metrics import Metrics
from forerun.server.prepare import (
    Context,
    Prepared,
    TooLongError,
    cutting,
    longest_prompt,
    prepare,
    prepare_small,
    reply_context,
)

_SWITCH_SECONDS = 0.0005  # a step takes the interpreter's lock a dozen times, and by default may wait 5 ms for each
_INSPECTION_SECONDS = 60  # of CPU; tokenizing the longest text takes some five
_MAX_PROMPT_SCORES = 2**20  # in one reply, where each takes about 30 bytes
_PIECES_AT_ONCE = 4096  # of JSON
_PROGRESS_SECONDS = 10
_READ_HERE_BYTES = 2**18  # which takes a millisecond

_Result = TypeVar("_Result")
_log = logging.getLogger("forerun")


class Shared:
    """What the models of one process have in common."""

    def __init__(self, config: ServerConfig, *, swaps: bool, offline: bool) -> None:
        """If it `swaps`, models come and go. If it is `offline`, nobody waits for any one answer."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        threading.stack_size(4 * STACK_BYTES)  # so that a grammar which a worker survived is safe here
        _native.return_large_blocks()
        self.offline, self.turns, self.cpu = (
            offline,
            Turns() if swaps else None,
            new_cpu(config.threads) if swaps else None,
        )
        self.threads, self.workers, self.inspecting = Threads(), Workers(), Workers(1)

    async def read(self, call: Call, parse: Callable[[bytes], _Result]) -> _Result:
        """Its body. A large one is read in a worker."""
        if len(call.body) <= _READ_HERE_BYTES:
            return parse(call.body)
        async with self.workers.reserved(call.tenant):
            return await self.workers.run(partial(parse, call.body), reading_seconds(call.size))

    def model(self, config: ServerConfig) -> Model:
        """Not yet loaded."""
        defaults = ({} if self.offline else {"temperature": 1.0}) | ({} if config.think else {"think": False})
        return Model(config, config.sampling, defaults, loads=False)


class Service:
    """Its coroutines belong on one event loop."""

    def __init__(self, config: ServerConfig, shared: Shared, model: Model, choice: Choice | None = None) -> None:
        self._config, self._model, builder = config, model, Builder(config)
        model.load(config, shared.cpu, choice)
        with suppress(InputError):  # a request that needs it gets the error
            _ = model.vocabulary  # building it later would stall every stream
        _ = model.tokenizer.aliased  # likewise
        self._runner = runner = builder.build(
            model.backend,
            model.table_name,
            threaded=True,
            prefix_gb=math.inf,
            whole_pages=not shared.offline,
            alone_gb=spare_gb(model.backend),
            paces_prompts=not shared.offline,
        )
        runner.turns, scheduler = shared.turns, runner.engine.scheduler
        if config.progress:
            _log.info(
                "a cache of %d tokens; at most %d for one request", scheduler.limits.cache_tokens, runner.max_context
            )
        self.about = about_model(model, config, runner.max_context)
        self._label = f"{self.about.name}: " * bool(shared.turns)
        self._maker = JobMaker(model, runner.max_context, bounds_predictions=True)
        self._metrics_of = cache(partial(Metrics, scheduler, self._label))
        self._threads, self._workers, self._inspecting = shared.threads, shared.workers, shared.inspecting
        self._load = Counter[str | None]()  # each tenant's answers, from their arrival to their end
        self._model_lost = False
        size = model.backend.vocab_size
        self._context = context = Context(runner.max_context, _exchange_tokens(model))
        self._inspector = Inspector(self.about.name, model.renderer, model.tokenizer, size, model.end_ids, context)

    @property
    def is_alive(self) -> bool:
        return self._runner.alive and not self._model_lost

    @property
    def kept_bytes(self) -> float:
        """Of the prefixes in its cache."""
        scheduler = self._runner.engine.scheduler
        return 1e9 * (self._config.cache_gb or 0) * scheduler.kept_tokens / scheduler.limits.cache_tokens

    def metrics(self, tenant: str | None) -> list[Metric]:
        return list(self._metrics_of(tenant).registry.collect())

    async def answer(self, call: Call) -> AsyncGenerator[Part, None]:
        arrived = time.monotonic()
        self.check_alive()
        if call.inspects and call.size > SMALL_BODY_BYTES:
            with self._admitted(call.tenant):
                unused, body = await self._inspected(Inspector.inspect, call)
                check_unused(unused := call.all_unused(unused), self._config.strict)
            yield Unused(unused)
            yield body
            return
        with self._admitted(call.tenant):
            try:
                prepared, jobs, context = await self._prepare(call)
            except TooLongError:
                prepared, jobs, context = await self._prepare(await self._inspected(Inspector.cut, call))
        for name, count in prepared.truncated.items():
            _log.info("to fit the context, the oldest %d %s are left out", count, name.removeprefix("truncated_"))
        yield Unused(prepared.unused)
        if isinstance(plan := prepared.plan, Inspect):
            yield await self._encoded(call, partial(plan.reply, context))
            return
        self._reserve(call.tenant, len(jobs))
        batches, unfinished = self._submit(jobs, call.tenant, plan, arrived), len(jobs)
        try:
            reply, gathered = plan.new_reply(context), list[Token | Finished]()
            if plan.streams:
                yield reply.opening()
                if ping := reply.ping():
                    yield Ping(ping)
            while unfinished:
                batch = await _next_batch(batches, jobs[0].request, arrived)
                try:
                    events = list(without_aborts(batch))
                except BaseException as error:  # it came from another thread
                    raise failure(error) from None
                if plan.streams and (reports := [event for event in batch if isinstance(event, Progress)]):
                    yield [chunk for report in reports for chunk in reply.progress(report)]
                unfinished -= sum(isinstance(event, Finished) for event in events)
                if not plan.streams:
                    gathered += events
                    continue
                # Chunks are made on the loop, where one with a prompt's scores takes a while.
                while prepared.request.scores_prompt and len(events) > 1:
                    yield reply.chunks([events.pop(0)])
                    await asyncio.sleep(0)
                if unfinished:
                    yield reply.chunks(events)
            last = reply.chunks(events) if plan.streams else await self._encoded(call, partial(reply.whole, gathered))
            if reply.stored:
                yield reply.stored
            yield last
        finally:
            self._runner.cancel(jobs)

    def close(self) -> None:
        self._runner.close()

    def check_alive(self) -> None:
        if not self.is_alive:
            raise ApiError(503, "the engine has stopped; restart the server")

    def _reserve(self, tenant: str | None, answers: int) -> None:
        """A full queue refuses only those who have their share of it."""
        limit, load = self._config.max_batch + self._config.max_queue, self._load
        if answers > limit:
            raise ApiError(400, f"the request asks for {answers} answers, and the server takes {limit} at a time", "n")
        if load.total() + answers > limit and (load[tenant] + answers) * len({tenant, *load}) > limit:
            raise queue_is_full(self._config.max_queue)
        load[tenant] += answers

    @contextmanager
    def _admitted(self, tenant: str | None) -> Iterator[None]:
        """Around the reading of a request, which meanwhile counts as one answer."""
        self._reserve(tenant, 1)
        try:
            yield
        except ContextError as error:
            name, tokens, room = error.args
            is_set = self._model.backend.cache_bytes or (self._config.cache_gb and not self._label)
            bound = "the server's --cache-gb" if is_set else "the server's memory"
            cause = "the model's context" if room == self._model.backend.max_context else bound
            message = f"the {name} has {tokens} tokens, and {cause} holds {room} with the answer"
            raise ApiError(400, message, code="context_length_exceeded") from None
        except ForerunError as error:  # a template that fails has most likely met messages that it was not written for
            raise refusal(error) from None
        finally:
            self._load -= Counter([tenant])

    async def _inspected(self, work: Callable[[Inspector, Call], _Result], call: Call) -> _Result:
        workers, inspector = self._inspecting, self._inspector
        async with workers.reserved(call.tenant):
            known = await workers.run(partial(do_again, inspector.key, work, call), _INSPECTION_SECONDS)
            return known or await workers.run(partial(inspector.keep_and_do, work, call), _INSPECTION_SECONDS)

    async def _prepare(self, call: Call) -> tuple[Prepared, list[Job], ReplyContext]:
        renderer, on_thread = self._model.renderer, partial(self._threads.run, call.tenant)
        if call.size <= SMALL_BODY_BYTES and (small := await on_thread(partial(prepare_small, call, renderer))):
            return await on_thread(partial(self._jobs, call, small))
        async with self._workers.reserved(call.tenant):
            prepared = await self._workers.run(
                partial(prepare, call, renderer, self._context), reading_seconds(call.size)
            )
            return await self._workers.finish(partial(self._jobs, call, prepared))

    def _jobs(self, call: Call, prepared: Prepared) -> tuple[Prepared, list[Job], ReplyContext]:
        model, request = self._model, prepared.request
        prepared = prepared._replace(unused=call.all_unused(prepared.unused))
        check_unused(prepared.unused, self._config.strict)
        if isinstance(prepared.plan, Inspect):
            jobs, prompts = [], list(map(model.tokenize, request.prompts))
        else:
            with cutting(prepared.may_cut):
                jobs = self._maker.jobs(request, call.tenant)
            if prepared.may_cut and jobs[0].request.prompt_length > longest_prompt(
                self._context.tokens, request.config
            ):
                raise TooLongError
            copies = [job.request.tokens.copy() for job in jobs[:: request.n]]  # the answers will grow the originals
            prompts = [copies[job.choice // request.n] for job in jobs]
        if request.config.logprobs is not None:
            _ = model.vocabulary  # refuses a tokenizer whose tokens' bytes are unknown
            scores = request.scores_prompt * sum(map(len, prompts)) * (request.config.logprobs + 1)
            if scores > _MAX_PROMPT_SCORES:
                counted = "the prompts' tokens, times n, times one more than logprobs"
                raise ApiError(400, f"echo asks for {scores} scores ({counted}); the limit is {_MAX_PROMPT_SCORES}")
        stats = [job.request.stats for job in jobs]
        context = reply_context(
            call, request, self.about.name, model.tokenizer, lambda: model.vocabulary, prompts, stats
        )
        return prepared, jobs, context._replace(truncated=prepared.truncated)

    async def _encoded(self, call: Call, make: Callable[[], object]) -> bytes:
        """Unlike `dumps`, this lets other threads run and can be abandoned, and a reply can be many megabytes."""
        abandoned = threading.Event()

        def encode() -> bytes:
            body, pieces = io.BytesIO(), json.JSONEncoder(default=lambda part: part()).iterencode(make())
            while not abandoned.is_set() and (some := list(islice(pieces, _PIECES_AT_ONCE))):
                body.write("".join(some).encode())
            return body.getvalue()

        try:
            return await self._threads.run(call.tenant, encode)
        finally:
            abandoned.set()

    def _submit(
        self, jobs: list[Job], tenant: str | None, plan: Generate, arrived: float
    ) -> asyncio.Queue[list[Event]]:
        """The runner never waits for a client: it only leaves the events in this queue."""
        batches, loop = asyncio.Queue[list[Event]](), asyncio.get_running_loop()
        held, metrics = list[Event](), self._metrics_of(tenant)
        silent, due = {job.choice for job in jobs}, 0.0 if plan.streams else math.inf

        def deliver(events: list[Event]) -> None:
            batches.put_nowait(events)
            ends = [event for event in events if isinstance(event, Finished | Aborted)]
            self._load -= Counter({tenant: len(ends)})
            for end in ends:
                self._model_lost |= isinstance(end, Aborted) and isinstance(end.error, ModelLostError)
                metrics.record(end, time.monotonic() - arrived)

        def sink(events: list[Event]) -> None:
            nonlocal held, due
            if silent:
                for choice in silent & {event.choice for event in events if isinstance(event, Token | Finished)}:
                    silent.remove(choice)
                    metrics.first_token.observe(time.monotonic() - arrived)
            held += events
            if time.monotonic() >= due or not all(isinstance(event, Token) for event in events):
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(deliver, held)
                held, due = [], max(due, time.monotonic() + plan.interval)

        self._runner.submit(jobs, sink)
        return batches


async def _next_batch(batches: asyncio.Queue[list[Event]], request: Request, arrived: float) -> list[Event]:
    """Meanwhile the log tells why there is no token yet."""
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROGRESS_SECONDS):
                return await batches.get()
        if (done := request.prefilled) < (total := request.prompt_length):
            state = f"{done} are read, {request.stats.cached_tokens} of them cached" if done else "it waits its turn"
            _log.info("a prompt of %d tokens, after %.0f s: %s", total, time.monotonic() - arrived, state)


def _exchange_tokens(model: Model) -> int:
    """Less one, since a template may leave nothing of an answer that is all thought."""
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 3]
    with suppress(ForerunError):
        return max(len(model.encode(ChatRequest(turns[:5]))) - len(model.encode(ChatRequest(turns[:3]))) - 1, 2)
    return 2
