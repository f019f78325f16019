"""The Ray Serve application: `serve run forerun.cluster:build model=...`. docs/server.md lists the arguments."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from fastapi import FastAPI
from prometheus_client import Metric
from pydantic import TypeAdapter, ValidationError, with_config
from ray import serve
from ray.serve.handle import DeploymentHandle

from forerun.config import ServerConfig, option
from forerun.errors import InputError, check_integer
from forerun.server.app import create_app
from forerun.server.auth import tenants_of
from forerun.server.call import About, Call, Part
from forerun.server.errors import ApiError, failure
from forerun.server.gateway import Gateway
from forerun.server.origins import allowed_origins
from forerun.server.router import Router

__all__ = ["build"]

_HEAD_NODE = "node:__internal_head__"
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@with_config(extra="forbid")
@dataclass(frozen=True, kw_only=True)
class _ClusterConfig(ServerConfig):
    cpus: int = option(4, int, low=1)  # of one replica
    allow_origin: tuple[str, ...] = ()
    gpus: float = option(0, float)
    min_replicas: int = option(1, int, low=1)
    max_replicas: int | None = None
    target_requests: float = option(4, float, high=256, above_low=True)  # on one replica, before another is started

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_alive is not None or self.memory_gb:
            raise InputError("a replica keeps its one model loaded, so it takes neither keep_alive nor memory_gb")
        if self.max_replicas is not None:
            check_integer("max_replicas", self.max_replicas, self.min_replicas)


class _Replica:
    def __init__(self, config: ServerConfig) -> None:
        self._service = Router(config)

    async def check_health(self) -> None:
        await self._service.describe()

    async def describe(self, name: str) -> About | ApiError:
        await self.check_health()
        try:
            return await self._service.describe(name)
        except ApiError as error:
            return error

    async def metrics(self, tenant: str | None) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, await self._service.metrics(tenant)

    async def answer(self, call: Call) -> AsyncIterator[Part | ApiError]:
        try:
            async with aclosing(self._service.answer(call)) as batches:
                async for batch in batches:
                    yield batch
        except Exception as error:
            yield failure(error)  # Ray would log one that is raised, and its message can quote the request

    async def __del__(self) -> None:
        """Ray Serve awaits this once the replica has drained."""
        if service := vars(self).pop("_service", None):
            await asyncio.to_thread(service.close)


class _Ingress:
    def __init__(
        self, replicas: DeploymentHandle[Any], max_queue: int, tenants: Collection[str], origins: re.Pattern[str]
    ) -> None:
        self._app = create_app(Gateway(replicas, max_queue), tenants, origins)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def build(arguments: dict[str, Any]) -> serve.Application:
    try:
        given = TypeAdapter(_ClusterConfig).validate_python(arguments)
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
        graceful_shutdown_timeout_s=given.drain_seconds,
    )
    ingress = serve.deployment(
        serve.ingress()(_Ingress),
        name="door",
        ray_actor_options={
            "num_cpus": 0,
            "resources": {_HEAD_NODE: 0.001},
        },  # so that no other node's loss ends a stream
        max_ongoing_requests=2 * (most * given.max_batch + given.max_queue) + 64,  # so that the refusal is ours, a 429
        graceful_shutdown_timeout_s=given.drain_seconds,
    )
    config = replace(given, threads=given.threads or given.cpus)
    origins = allowed_origins(given.allow_origin)
    application: serve.Application = ingress.bind(replicas.bind(config), given.max_queue, tenants_of([]), origins)
    return application
