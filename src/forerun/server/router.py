"""A server's models as one service: each call goes to the one that it names."""

import asyncio
import gc
import math
import os
import warnings
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from prometheus_client import Metric, ProcessCollector

from forerun.backends.llama import library
from forerun.backends.native.cpu import usable_memory
from forerun.config import ServerConfig
from forerun.errors import ForerunError, InputError, ModelError
from forerun.models.encoders import EncoderError, Task
from forerun.server.call import About, Call, Part, Unused
from forerun.server.errors import ApiError, queue_is_full
from forerun.server.metrics import merged
from forerun.server.names import listed_as, plain, wish_in
from forerun.server.protocols.ollama_request import unloaded
from forerun.server.residents import Residents
from forerun.server.served import Loaded, Served
from forerun.server.served_encoder import ServedEncoder
from forerun.server.served_writer import ServedWriter
from forerun.server.service import Shared

USUAL_KEEP_ALIVE = 300  # seconds, as in Ollama


def _forbid_downloads() -> None:
    from huggingface_hub import constants  # slow to import

    os.environ["HF_HUB_OFFLINE"], constants.HF_HUB_OFFLINE = "1", True


def _served(config: ServerConfig, shared: Shared, *, is_named: bool) -> Served:
    try:
        return ServedWriter(config, shared, is_named=is_named)
    except EncoderError as error:
        files = error.files
    return ServedEncoder(config, shared, files, is_named=is_named)


def _none_for(task: Task | None) -> ApiError:
    what = "embeddings are" if task == "embedding" else f"{task} is"
    way = "serve one for that too, as in `forerun serve MODEL OTHER`"
    if task != "completion" and (missing := library.lack()):
        way = f"install {missing}, and {way}"
    return ApiError(404, f"{what} not supported by any model here: {way}", code="not_supported")


class Router:
    def __init__(
        self,
        config: ServerConfig,
        named: Sequence[str | Path] = (),
        listed: Sequence[str] = (),
        *,
        offline: bool = False,
    ) -> None:
        """`named` are further models, which must all work. Those that are only `listed` are left out if they do not.

        `offline` says that nobody waits for any one answer.
        """
        self._config, self._load, self._process = config, Counter[str | None](), ProcessCollector(registry=None)
        swaps = bool(named or listed or config.keep_alive is not None or config.memory_gb)
        self._shared, self._residents = Shared(config, swaps=swaps, offline=offline), None
        self._models = [] if config.model in listed else [_served(config, self._shared, is_named=True)]
        if swaps:
            self._residents = self._prepare(named, listed)

    async def models(self) -> list[About]:
        if not self._residents:
            return [await self.describe()]
        return [model.about._replace(expires=self._residents.expires(model)) for model in self._models]

    async def describe(self, name: str = "", *, loads: bool = False) -> About:
        model, _ = await self._find(name, None)
        if loads or not self._residents:
            async with self._using(model) as service:
                service.check_alive()
        elif model.about.template is None:
            await asyncio.shield(self._residents.aside(model, model.read_template))
        return model.about

    async def metrics(self, tenant: str | None) -> list[Metric]:
        own = [(model.about.name, service.metrics(tenant)) for model in self._models if (service := model.service)]
        return [*self._process.collect(), *(merged("model", own) if self._residents else own[0][1])]

    async def answer(self, call: Call) -> AsyncGenerator[Part, None]:
        if self._load[call.tenant] >= 2 * (self._config.max_batch + self._config.max_queue):
            raise queue_is_full(self._config.max_queue)
        self._load[call.tenant] += 1
        try:
            wish = await self._shared.read(call, wish_in)
            model, is_its_name = await self._find(str(wish.model or ""), call.tenant, call.task)
            keep_alive = wish.seconds if self._residents else None
            call = replace(
                call, unused=("model",) * (not is_its_name), honoured=("keep_alive",) * bool(self._residents)
            )
            if self._config.strict and not is_its_name:
                raise self._not_served("no model here has this name")
            if self._residents and keep_alive == 0 and (reply := unloaded(call, model.about.name)):
                self._residents.dismiss(model)
                yield Unused(call.unused)
                yield reply
                return
            async with aclosing(self._answer(model, call, keep_alive)) as parts:
                async for part in parts:
                    yield part
        finally:
            self._load -= Counter([call.tenant])

    def close(self) -> None:
        if self._residents:
            self._residents.close()
        for service in filter(None, (model.service for model in self._models)):
            service.close()

    def _answer(self, model: Served, call: Call, keep_alive: float | None) -> AsyncGenerator[Part, None]:
        async def parts() -> AsyncGenerator[Part, None]:
            async with self._using(model, keep_alive) as service, aclosing(service.answer(call)) as own:
                async for part in own:
                    yield part

        return _read_ahead(parts()) if self._residents else parts()

    def _using(self, model: Served, keep_alive: float | None = None) -> AbstractAsyncContextManager[Loaded]:
        if self._residents:
            return self._residents.using(model, keep_alive)
        assert model.service
        return nullcontext(model.service)

    async def _find(self, name: str, tenant: str | None, task: Task | None = None) -> tuple[Served, bool]:
        """And whether it is the one that was meant. An alias comes before another model's own name."""
        wanted, able = plain(name), [model for model in self._models if task in (None, model.about.task)]
        if not able:
            raise _none_for(task)
        if named := next((model for model in (*able, *self._models) if not wanted or wanted in model.names), None):
            if named not in able:
                cause = f"{named.about.name} is for {named.about.task}; for {task}, name {able[0].about.name}"
                raise ApiError(400, cause, "model")
            return named, True
        if listed := await self._shared.threads.run(tenant, partial(listed_as, name)):
            way = f"start Forerun with it, as in `forerun serve {listed}` or `forerun serve --all`"
            raise self._not_served(f"this machine has {listed}, which is not served; {way}")
        return able[0], False

    def _not_served(self, cause: str) -> ApiError:
        served = ", ".join(model.about.name for model in self._models)
        return ApiError(404, f"{cause}. Served here: {served}", "model", "model_not_found", "the model is not served")

    def _prepare(self, named: Sequence[str | Path], listed: Sequence[str]) -> Residents:
        config, models = self._config, self._models
        for name in named:
            models.append(new := _served(config.for_another(name), self._shared, is_named=True))
            if any(plain(new.about.name) == plain(model.about.name) for model in models[:-1]):
                raise InputError(f"two of the models have the name {new.about.name}; give the first an --alias")
        allowance = 1e9 * config.memory_gb if config.memory_gb else usable_memory()
        spare = allowance - sum(model.bytes_unloaded for model in models)
        for model in models:
            model.prepare(spare + model.bytes_unloaded)
        _forbid_downloads()
        for name in sorted(listed, key=lambda name: name != config.model):
            if not any(plain(name) in model.names for model in models):
                try:
                    new = _served(
                        config if name == config.model else config.for_another(name), self._shared, is_named=False
                    )
                    new.prepare(spare)
                    models.append(new)
                except (ForerunError, OSError) as error:
                    warnings.warn(f"{name} is not served: {error}", stacklevel=1)
        if not models:
            raise ModelError("none of this machine's models can be served")
        models.sort(key=lambda model: model.about.task != "completion")  # clients take the first for the default
        for model in models:
            model.go_quiet()
        gc.collect()
        gc.freeze()  # so that the collection after each unload is short
        keep_alive = USUAL_KEEP_ALIVE if config.keep_alive is None else config.keep_alive
        return Residents(models, allowance, math.inf if keep_alive < 0 else keep_alive)


async def _read_ahead(parts: AsyncGenerator[Part, None]) -> AsyncGenerator[Part, None]:
    """So that a client which has stopped reading does not keep a model in memory."""
    ready = asyncio.Queue[Part | Exception | None]()

    async def read() -> None:
        try:
            async with aclosing(parts):
                async for part in parts:
                    ready.put_nowait(part)
            ready.put_nowait(None)
        except Exception as error:
            ready.put_nowait(error)

    reading = asyncio.create_task(read())
    try:
        while (part := await ready.get()) is not None:
            if isinstance(part, Exception):
                raise part
            yield part
    finally:
        reading.cancel()
