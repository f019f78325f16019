"""A cluster's replicas as one service: a conversation keeps to its replica, and an answer outlives it."""

import asyncio
import json
from collections import Counter
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from prometheus_client import Metric
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from forerun.server.call import About, Call, Chunk, Part
from forerun.server.errors import ApiError, queue_is_full
from forerun.server.isolation import SMALL_BODY_BYTES, Workers, reading_seconds
from forerun.server.metrics import merged
from forerun.server.prepare import conversation_of

_ATTEMPTS = 4
_CONTROL_SECONDS = 5


def _mark(chunk: Chunk) -> int:
    """Of what it says, which timings and the sources of tokens are no part of."""
    said = {name: value for name, value in chunk.data.items() if name != "timings"}
    choices = [choice | {"token_sources": None} for choice in said.get("choices", ())]
    return hash(json.dumps(choices if "choices" in said else said))


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Any], max_queue: int) -> None:
        self._replicas, self._max_queue, self._workers = replicas, max_queue, Workers()

    async def models(self) -> list[About]:
        return [await self.describe()]

    async def describe(self, name: str = "", *, loads: bool = False) -> About:
        if isinstance(about := (await self._ask_all("describe", name))[0], ApiError):
            raise about
        return About(*about)

    async def metrics(self, tenant: str | None) -> list[Metric]:
        return merged("replica", await self._ask_all("metrics", tenant))

    async def answer(self, call: Call) -> AsyncGenerator[Part, None]:
        """If a replica dies, another gives the same answer, and what the client already has is left out."""
        handle = self._replicas.options(method_name="answer", stream=True, session_id=await self._conversation(call))
        sent: dict[tuple[int | None, int], int] = {}  # a choice and a place in it -> that chunk's hash
        for _ in range(_ATTEMPTS):
            response: Any = handle.remote(call)
            places = Counter[int | None]()
            try:
                async for chunks in response:
                    if isinstance(chunks, ApiError):
                        raise chunks
                    if not isinstance(chunks, list):
                        yield chunks
                        if isinstance(chunks, bytes):
                            return
                        continue
                    fresh = []
                    for chunk in chunks:
                        if chunk.incidental:
                            fresh.append(chunk)
                            continue
                        places[chunk.choice] += 1
                        place, mark = (chunk.choice, places[chunk.choice]), _mark(chunk)
                        if place not in sent:
                            sent[place] = mark
                            fresh.append(chunk)
                        elif sent[place] != mark:
                            raise ApiError(503, "the replica was lost, and the next one's answer differs")
                    yield fresh
                return
            except BackPressureError:
                raise queue_is_full(self._max_queue) from None
            except RayActorError:
                continue
            except (RayTaskError, RayServeException) as error:
                raise ApiError(503, f"the cluster could not answer ({type(error).__name__})") from None
            finally:
                response.cancel()
        raise ApiError(503, f"{_ATTEMPTS} replicas in a row were lost")

    async def _conversation(self, call: Call) -> str:
        if not call.parse:
            return call.id
        if call.size <= SMALL_BODY_BYTES:
            return conversation_of(call)
        async with self._workers.reserved(call.tenant):
            return await self._workers.run(partial(conversation_of, call), reading_seconds(call.size))

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        try:
            async with asyncio.timeout(_CONTROL_SECONDS):
                results = await self._replicas.broadcast(method, *arguments).results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            results = []
        if answers := [result for result in results if not isinstance(result, BaseException)]:
            return answers
        raise ApiError(503, "no replica is ready")
