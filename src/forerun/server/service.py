"""One model on one runner, answering calls."""

import asyncio
import json
import logging
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from prometheus_client import Metric

from forerun import _native
from forerun.chat.events import Aborted, Event, Finished, Token
from forerun.config import ServerConfig
from forerun.errors import ContextError, ForerunError, InputError, ModelLostError
from forerun.runtime.build import Builder, default_cache_gb
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.model import Model
from forerun.server.call import Call, Chunk, Json, Reply, ReplyContext
from forerun.server.errors import ApiError, failure, queue_is_full
from forerun.server.isolation import SMALL_BODY_BYTES, STACK_BYTES, Workers, to_the_end
from forerun.server.metrics import Metrics
from forerun.server.prepare import Prepared, prepare, prepare_small

_SWITCH_SECONDS = 0.0005  # a step takes the interpreter's lock a dozen times, and by default may wait 5 ms for each


class Service:
    """Its coroutines belong on one event loop."""

    def __init__(self, config: ServerConfig) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        threading.stack_size(4 * STACK_BYTES)  # so that a grammar which a worker survived is safe here
        _native.return_large_blocks()
        self._config = config = replace(config, cache_gb=config.cache_gb or default_cache_gb())
        builder = Builder(config)
        self._model = model = Model(config, config.sampling)
        with suppress(InputError):  # a request that needs it gets the error
            _ = model.vocabulary  # building it later would stall every stream
        _ = model.tokenizer.aliased  # likewise
        self._runner = runner = builder.build(model.backend, model.table_name, threaded=True, prefix_gb=math.inf)
        scheduler = runner.engine.scheduler
        logging.getLogger("forerun").info(
            "a cache of %d tokens; at most %d for one request", scheduler.limits.cache_tokens, runner.max_context
        )
        self._maker = JobMaker(model, runner.max_context, bounds_predictions=True)
        self._metrics, self._workers = Metrics(scheduler), Workers()
        self._load = Counter[str | None]()  # each tenant's answers, from their arrival to their end
        self._model_lost = False
        self._started = int(time.time())

    async def describe(self) -> Json:
        self._check_alive()
        about = {"id": self._model.public_name, "object": "model", "created": self._started, "owned_by": "forerun"}
        return about | {"max_model_len": self._runner.max_context}

    async def metrics(self) -> list[Metric]:
        return list(self._metrics.registry.collect())

    async def answer(self, call: Call) -> AsyncGenerator[list[Chunk] | bytes, None]:
        arrived = time.monotonic()
        self._check_alive()
        self._reserve(call.tenant, 1)
        try:
            streams, jobs, reply = await self._prepare(call)
        except ContextError as error:
            name, tokens, room = error.args
            cause = "the model's context" if room == self._model.backend.max_context else "the server's --cache-gb"
            message = f"the {name} has {tokens} tokens, and {cause} holds {room} with the answer"
            raise ApiError(400, message, code="context_length_exceeded") from None
        except ForerunError as error:  # a template that fails has most likely met messages that it was not written for
            raise ApiError(400, str(error)) from None
        finally:
            self._load -= Counter([call.tenant])
        self._reserve(call.tenant, len(jobs))
        batches, unfinished = self._submit(jobs, call.tenant, streams, arrived), len(jobs)
        try:
            gathered: list[Token | Finished] = []
            if streams:
                yield reply.opening()
            while unfinished:
                events = _sound(await batches.get())
                unfinished -= sum(isinstance(event, Finished) for event in events)
                if streams:
                    yield reply.chunks(events)
                else:
                    gathered += events
            if not streams:  # unlike `dumps`, this lets other threads run, and a reply can be many megabytes
                encode = json.JSONEncoder().iterencode
                yield await asyncio.to_thread(lambda: "".join(encode(reply.whole(gathered))).encode())
        finally:
            self._runner.cancel(jobs)

    def close(self) -> None:
        self._runner.close()

    def _check_alive(self) -> None:
        if self._model_lost or not self._runner.alive:
            raise ApiError(503, "the engine has stopped; restart the server")

    def _reserve(self, tenant: str | None, answers: int) -> None:
        """A full queue refuses only those who have their share of it."""
        limit, load = self._config.max_batch + self._config.max_queue, self._load
        if answers > limit:
            raise ApiError(400, f"the request asks for {answers} answers, and the server takes {limit} at a time", "n")
        if load.total() + answers > limit and (load[tenant] + answers) * len({tenant, *load}) > limit:
            raise queue_is_full(self._config.max_queue)
        load[tenant] += answers

    async def _prepare(self, call: Call) -> tuple[bool, list[Job], Reply]:
        renderer = self._model.renderer
        if len(call.body) <= SMALL_BODY_BYTES and (small := await asyncio.to_thread(prepare_small, call, renderer)):
            return await asyncio.to_thread(self._jobs, call, small)
        async with self._workers.reserved(call.tenant):
            prepared = await self._workers.run(partial(prepare, call, renderer))
            return await to_the_end(asyncio.to_thread(self._jobs, call, prepared))

    def _jobs(self, call: Call, prepared: Prepared) -> tuple[bool, list[Job], Reply]:
        model, request = self._model, prepared.request
        jobs = self._maker.jobs(request, call.tenant)
        if request.config.logprobs is not None:
            _ = model.vocabulary  # refuses a tokenizer whose tokens' bytes are unknown

        def prompt_text(choice: int) -> str:
            prompt = request.prompts[choice // request.n]
            return model.tokenizer.core.decode(prompt) if isinstance(prompt, list) else str(prompt)

        lengths = [job.request.prompt_length for job in jobs]
        context = ReplyContext(
            call.id, call.created, model.public_name, lengths, prompt_text, lambda id: model.vocabulary.bytes_of(id)
        )
        return prepared.streams, jobs, prepared.new_reply(context)

    def _submit(self, jobs: list[Job], tenant: str | None, streams: bool, arrived: float) -> asyncio.Queue[list[Event]]:
        """The runner never waits for a client: it only leaves the events in this queue."""
        batches, loop = asyncio.Queue[list[Event]](), asyncio.get_running_loop()
        held: list[Event] = []
        silent = {job.choice for job in jobs}

        def deliver(events: list[Event]) -> None:
            batches.put_nowait(events)
            ends = [event for event in events if not isinstance(event, Token)]
            self._load -= Counter({tenant: len(ends)})
            for end in ends:
                self._model_lost |= isinstance(end, Aborted) and isinstance(end.error, ModelLostError)
                self._metrics.record(end)

        def sink(events: list[Event]) -> None:
            nonlocal held
            if silent:
                for choice in silent & {event.choice for event in events if not isinstance(event, Aborted)}:
                    silent.remove(choice)
                    self._metrics.first_token.observe(time.monotonic() - arrived)
            held += events
            if streams or not all(isinstance(event, Token) for event in events):
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(deliver, held)
                held = []

        self._runner.submit(jobs, sink)
        return batches


def _sound(events: Sequence[Event]) -> list[Token | Finished]:
    for event in events:
        if isinstance(event, Aborted):
            raise failure(event.error or ForerunError("the answer was cancelled"))
    return [event for event in events if not isinstance(event, Aborted)]
