"""The Ray Serve application: `serve run forerun.cluster:build model=...`. docs/server.md lists the arguments."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from pydantic import TypeAdapter, ValidationError, with_config
from ray import serve
from ray.serve.handle import DeploymentHandle

from forerun.errors import InputError, check_integer, check_number
from forerun.server.app import create_app
from forerun.server.call import Call, Event
from forerun.server.gateway import Gateway
from forerun.server.refusal import ApiError
from forerun.server.service import Service
from forerun.server.settings import DRAIN_SECONDS, Settings, owners_of

__all__ = ["build"]

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@with_config(extra="forbid")
@dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    cpus: int = 4  # of one replica
    gpus: float = 0
    min_replicas: int = 1
    max_replicas: int | None = None
    target_requests: float = 4  # under way on one replica, above which another is started

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("cpus", self.cpus, 1)
        check_integer("min_replicas", self.min_replicas, 1)
        check_integer(
            "max_replicas", self.min_replicas if self.max_replicas is None else self.max_replicas, self.min_replicas
        )
        check_number("target_requests", self.target_requests, 0, 256, above_low=True)


class _Replica:
    def __init__(self, settings: Settings) -> None:
        self._service = Service(settings)

    async def describe(self) -> dict[str, Any]:
        return await self._service.describe()

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, await self._service.metrics()

    async def answer(self, call: Call) -> AsyncIterator[list[Event] | ApiError]:
        try:
            async with aclosing(self._service.answer(call)) as batches:
                async for batch in batches:
                    yield batch
        except ApiError as error:
            yield error  # Ray would log one that is raised, and its message can quote the request

    async def __del__(self) -> None:
        """Ray Serve awaits this once the replica has drained."""
        if service := vars(self).pop("_service", None):
            await asyncio.to_thread(service.close)


class _Door:
    def __init__(self, replicas: DeploymentHandle[Any], max_queue: int, owners: Collection[str]) -> None:
        self._app = create_app(Gateway(replicas, max_queue), owners)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def build(arguments: dict[str, Any]) -> serve.Application:
    try:
        given = TypeAdapter(_Arguments).validate_python(arguments)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise InputError(": ".join([*map(str, error["loc"]), error["msg"]])) from None
    most = given.max_replicas or given.min_replicas
    replicas = serve.deployment(
        _Replica,
        name="replica",
        ray_actor_options={"num_cpus": given.cpus, "num_gpus": given.gpus},
        autoscaling_config={
            "min_replicas": given.min_replicas,
            "max_replicas": most,
            "target_ongoing_requests": given.target_requests,
        },
        max_ongoing_requests=given.max_batch,
        max_queued_requests=max(1, given.max_queue),
        request_router_config={"request_router_class": _ROUTER},
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    )
    door = serve.deployment(
        serve.ingress()(_Door),
        name="door",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=2 * (most * given.max_batch + given.max_queue) + 64,  # so that the refusal is ours, a 429
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
    )
    settings = replace(given, threads=given.threads or given.cpus)
    application: serve.Application = door.bind(replicas.bind(settings), given.max_queue, owners_of([]))
    return application
