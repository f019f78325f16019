"""Which of several models are in memory, and whose turn it is when they do not all fit."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from forerun.errors import ForerunError
from forerun.server.errors import ApiError, failure
from forerun.server.isolation import silence
from forerun.server.served import Loaded, Served

PATIENCE_SECONDS = 2  # for which later requests may pass one that waits for memory, since a swap costs time too

_Result = TypeVar("_Result")
_log = logging.getLogger("forerun")


@dataclass
class _State:
    keep_alive: float
    loading: asyncio.Future[Loaded] | None = None  # it counts as loaded from the start of that
    users: int = 0
    busy_since: float = 0
    idle_since: float = 0
    expiry: asyncio.TimerHandle | None = None


class _Waiter(NamedTuple):
    model: Served
    since: float
    admitted: asyncio.Future[None]


class Residents:
    """Its methods belong on one event loop. One thread loads and unloads in order, so room is made first."""

    def __init__(self, models: Sequence[Served], allowance: float, keep_alive: float) -> None:
        self._states = {model: _State(keep_alive) for model in models}
        self._allowance, self._keep_alive, self._waiting = allowance, keep_alive, list[_Waiter]()
        self._loader = ThreadPoolExecutor(1, "loader")

    def expires(self, model: Served) -> float | None:
        """The time at which it will be unloaded, if nothing asks for it. None if it is not loaded."""
        state = self._states[model]
        if not (state.loading and state.loading.done()):
            return None
        return time.time() + state.keep_alive - (0 if state.users else time.monotonic() - state.idle_since)

    @asynccontextmanager
    async def using(self, model: Served, keep_alive: float | None = None) -> AsyncIterator[Loaded]:
        state, waiter = self._states[model], _Waiter(model, time.monotonic(), asyncio.Future())
        self._waiting.append(waiter)
        try:
            self._admit()
            await asyncio.shield(waiter.admitted)
            state.keep_alive = self._keep_alive if keep_alive is None else keep_alive
            assert state.loading
            yield await asyncio.shield(state.loading)
        finally:
            self._release(model) if waiter.admitted.done() else self._waiting.remove(waiter)
            self._admit()

    def dismiss(self, model: Served) -> None:
        """As soon as it is idle."""
        (state := self._states[model]).keep_alive = 0
        if not state.users:
            self._unload(model, "as asked")

    def aside(self, model: Served, work: Callable[[], _Result]) -> asyncio.Future[_Result]:
        def guarded() -> _Result:
            try:
                return work()
            except (ForerunError, OSError) as error:  # its message may name the machine's paths
                _log.error("%s cannot be loaded: %s", model.about.name, error)
            except Exception as error:
                failure(error)
            raise ApiError(500, f"the model {model.about.name} cannot be loaded; the server's log says why")

        running = asyncio.get_running_loop().run_in_executor(self._loader, guarded)
        running.add_done_callback(silence)  # its callers may all have left
        return running

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _admit(self) -> None:
        blocked_since, still = math.inf, []
        for waiter in self._waiting:
            state, may_pass = self._states[waiter.model], time.monotonic() - blocked_since < PATIENCE_SECONDS
            if state.users:  # all that waited for a model get it together
                is_admitted = (may_pass or waiter.since <= state.busy_since) and not _is_broken(state)
            else:
                is_admitted = may_pass and self._make_busy(waiter.model)
            if is_admitted:
                state.users += 1
                waiter.admitted.set_result(None)
            else:
                blocked_since = min(blocked_since, waiter.since)
                still.append(waiter)
        self._waiting = still

    def _make_busy(self, model: Served) -> bool:
        state, states = self._states[model], self._states

        def is_too_much(*, with_idle: bool) -> bool:
            loaded = [one for one, own in states.items() if one is model or own.users or (with_idle and own.loading)]
            needed = sum(
                one.bytes_loaded(busy=bool(one is model or own.users)) if one in loaded else one.bytes_unloaded
                for one, own in states.items()
            )
            return needed > self._allowance

        def crowds_gpu(*, with_idle: bool) -> bool:
            others = (
                one for one, own in states.items() if one is not model and (own.users or (with_idle and own.loading))
            )
            return model.gpu_share + sum(one.gpu_share for one in others) > 1

        if any(own.users for own in states.values()) and (is_too_much(with_idle=False) or crowds_gpu(with_idle=False)):
            return False
        for other in sorted(states, key=lambda one: states[one].idle_since):
            is_in_the_way = is_too_much(with_idle=True) or (other.gpu_share and crowds_gpu(with_idle=True))
            if other is not model and not states[other].users and is_in_the_way:
                self._unload(other, f"to make room for {model.about.name}")
        if _is_broken(state):
            self._unload(model, "after a failure")
        if state.expiry:
            state.expiry.cancel()
        state.loading, state.busy_since = state.loading or self.aside(model, model.load), time.monotonic()
        return True

    def _release(self, model: Served) -> None:
        state = self._states[model]
        state.users -= 1
        if not state.users:
            state.idle_since = time.monotonic()
            if _is_broken(state):
                self._unload(model, "after a failure")
            elif state.keep_alive < math.inf:
                state.expiry = asyncio.get_running_loop().call_later(state.keep_alive, self._unload, model, "as idle")

    def _unload(self, model: Served, cause: str) -> None:
        state = self._states[model]
        if state.expiry:
            state.expiry.cancel()
        if state.loading:
            _log.info("%s is unloaded, %s", model.about.name, cause)
            state.loading = None
            with suppress(RuntimeError):  # the server is closing
                self.aside(model, model.unload)


def _is_broken(state: _State) -> bool:
    loading = state.loading
    return bool(loading and loading.done() and (loading.exception() or not loading.result().is_alive))
