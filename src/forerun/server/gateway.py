"""A cluster's replicas as one service: a conversation keeps to its replica, and an answer outlives it."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from prometheus_client import Metric
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle

from forerun.server.call import Call, Event
from forerun.server.fields import ChatBody
from forerun.server.refusal import ApiError, queue_is_full

_ATTEMPTS = 4
_CONTROL_SECONDS = 5
_OPENING = 256  # characters or tokens of a raw prompt that stand for its conversation


def conversation_of(call: Call) -> str:
    """The same for every turn: it is taken from the messages up to the user's first."""
    body = call.body
    opening: object
    if body.prompt_cache_key:
        opening = body.prompt_cache_key
    elif isinstance(body, ChatBody):
        first = next((at for at, message in enumerate(body.messages) if message.role == "user"), 0)
        opening = [message.content for message in body.messages[: first + 1]]
    else:
        opening = body.prompt[0][:_OPENING]
    return hashlib.sha256(json.dumps([call.owner, opening]).encode()).hexdigest()


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Any], max_queue: int) -> None:
        self._replicas, self._max_queue = replicas, max_queue

    async def describe(self) -> dict[str, Any]:
        return dict(next(iter(await self._ask_all("describe"))))

    async def metrics(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for replica, metrics in await self._ask_all("metrics"):
            for metric in metrics:
                family = merged.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                family.samples += [one._replace(labels=one.labels | {"replica": replica}) for one in metric.samples]
        return list(merged.values())

    async def answer(self, call: Call) -> AsyncGenerator[list[Event], None]:
        """If a replica dies, another gives the same answer, and what the client already has is left out."""
        handle = self._replicas.options(method_name="answer", stream=True, session_id=conversation_of(call))
        sent: dict[tuple[int | None, int], int] = {}  # a choice and a place in it -> that event's hash
        for _ in range(_ATTEMPTS):
            response: Any = handle.remote(call)
            places = Counter[int | None]()
            try:
                async for events in response:
                    if isinstance(events, ApiError):
                        raise events
                    fresh = []
                    for event in events:
                        places[event.choice] += 1
                        place, mark = (event.choice, places[event.choice]), hash(json.dumps(event.data["choices"]))
                        if place not in sent:
                            sent[place] = mark
                            fresh.append(event)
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

    async def _ask_all(self, method: str) -> list[Any]:
        try:
            async with asyncio.timeout(_CONTROL_SECONDS):
                results = await self._replicas.broadcast(method).results_async(return_exceptions=True)
        except (TimeoutError, RayError, RayServeException):
            results = []
        if answers := [result for result in results if not isinstance(result, BaseException)]:
            return answers
        raise ApiError(503, "no replica is ready")
