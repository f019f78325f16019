"""One HTTP request on its way through the server."""

import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from prometheus_client import Metric

from forerun.server.fields import Body


@dataclass(frozen=True)
class Call:
    """Nothing is left to chance after this, so a second replica can give the same answer."""

    body: Body
    owner: str | None
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    spare_seed: int = field(default_factory=lambda: secrets.randbits(62))


class Event(NamedTuple):
    """A chunk of a stream, or a whole reply."""

    choice: int | None  # None for what belongs to all of them
    data: dict[str, Any]


class Answering(Protocol):
    """What the routes stand in front of: one engine, or a cluster."""

    async def describe(self) -> dict[str, Any]:
        """The model, as /v1/models lists it."""

    async def metrics(self) -> list[Metric]: ...

    def answer(self, call: Call) -> AsyncGenerator[list[Event], None]:
        """Raises an ApiError, before the first events if it can. Closing it stops the work."""
