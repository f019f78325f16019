"""One model on one engine, answering calls."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from prometheus_client import Metric

from forerun.config import LoadConfig
from forerun.core.engine import Engine
from forerun.core.prefixes import PAGE_TOKENS, PrefixCache
from forerun.core.protocols import Drafter
from forerun.drafters.catalog import check_drafter, new_budget, new_drafter, table_of
from forerun.drafters.table_store import TableStore
from forerun.errors import ForerunError, InputError
from forerun.heads.files import TrainedHeads
from forerun.runtime.model import Model
from forerun.server.call import Call, Event
from forerun.server.drafters import OwnDrafters
from forerun.server.jobs import JobMaker
from forerun.server.metrics import Metrics
from forerun.server.refusal import ApiError, queue_is_full
from forerun.server.reply import Reply
from forerun.server.settings import Settings
from forerun.server.worker import Ticket, Worker, failure

_SAVE_SECONDS = 120


class Service:
    """Its coroutines belong on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        trained = None if settings.heads is None else TrainedHeads(settings.heads)
        check_drafter(settings.drafter, settings.tree_nodes, trained)
        self._model = model = Model(LoadConfig.among(vars(settings)))
        backend = model.backend
        cache_tokens = settings.cache_bytes // backend.token_bytes
        if cache_tokens < 2 * PAGE_TOKENS:
            raise InputError(f"--cache-gb holds only {cache_tokens} tokens of this model; it needs {2 * PAGE_TOKENS}")
        self._context = min(backend.max_context, cache_tokens - PAGE_TOKENS)
        logging.getLogger("forerun").info(
            "a cache of %d tokens; at most %d for one request", cache_tokens, self._context
        )

        self._new_drafter = partial(
            new_drafter, settings.drafter, backend.vocab_size, backend.load_heads(trained) if trained else None
        )
        self._drafters: dict[str | None, Drafter] = {}
        self._stores: list[TableStore] = []
        example = self._new_drafter()
        drafter = example and OwnDrafters(example, self._drafter_of)
        engine = Engine(
            backend, drafter, new_budget(backend, settings.tree_nodes if drafter else None), settings.max_batch
        )
        engine.isolates = True
        scheduler = engine.scheduler
        scheduler.cache_tokens, scheduler.prefixes = cache_tokens, PrefixCache(cache_tokens)
        scheduler.rows_beside_answers = backend.prefill_rows // 2
        self._metrics = Metrics()
        self._metrics.watch(scheduler)
        self._maker = JobMaker(model, self._context)
        self._preparing = 0  # choices that are not yet the worker's
        self._started, self._next_save = int(time.time()), time.monotonic() + _SAVE_SECONDS
        self._worker = Worker(engine, self._metrics, self._save_if_due)

    async def describe(self) -> dict[str, Any]:
        about = {"id": self._model.public_name, "object": "model", "created": self._started, "owned_by": "forerun"}
        return about | {"max_model_len": self._context}

    async def metrics(self) -> list[Metric]:
        return list(self._metrics.registry.collect())

    async def answer(self, call: Call) -> AsyncGenerator[list[Event], None]:
        arrived, news, loop = time.monotonic(), asyncio.Event(), asyncio.get_running_loop()
        reply = await self._prepare(call)

        def notify() -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(news.set)

        ticket = Ticket(reply.jobs, notify, call.body.stream, arrived)
        self._worker.submit(ticket)
        try:
            if ticket.streams:
                yield reply.opening()
            while not reply.ended:
                await news.wait()
                news.clear()
                if ticket.error:
                    raise ticket.error
                if ticket.streams:
                    yield list(reply.news(ticket.outputs))
                elif len(ticket.outputs) == len(ticket.jobs):
                    yield [reply.whole(ticket.outputs)]
                    return
        finally:
            ticket.cancel()

    def close(self) -> None:
        self._worker.stop()
        self._save()

    async def _prepare(self, call: Call) -> Reply:
        choices, settings = call.body.choices, self._settings
        if choices > (limit := settings.max_batch + settings.max_queue):
            raise ApiError(400, f"the request asks for {choices} answers, and the server takes {limit} at a time", "n")
        if self._worker.load + self._preparing + choices > limit:
            raise queue_is_full(settings.max_queue)
        self._preparing += choices
        try:
            return await asyncio.to_thread(Reply, call, self._model, self._maker)
        except ForerunError as error:
            # A template that fails has most likely met messages that it was not written for.
            raise ApiError(400, str(error)) from None
        except ApiError:
            raise
        except Exception as error:
            raise failure(error) from None
        finally:
            self._preparing -= choices

    def _drafter_of(self, owner: str | None) -> Drafter:
        if owner not in self._drafters:
            drafter = self._new_drafter()
            assert drafter
            if table := table_of(drafter):
                self._stores.append(TableStore(table, self._model.label, self._model.tokenizer.digest, owner))
            self._drafters[owner] = drafter
        return self._drafters[owner]

    def _save_if_due(self) -> None:
        if time.monotonic() >= self._next_save:
            self._save()
            self._next_save = time.monotonic() + _SAVE_SECONDS

    def _save(self) -> None:
        if self._settings.learn:
            for store in self._stores:
                store.save()
