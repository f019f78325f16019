"""One HTTP request on its way through the server, and what a protocol must supply for it."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from forerun.chat.events import Finished, Token
from forerun.chat.request import GenerationRequest

if TYPE_CHECKING:
    from prometheus_client import Metric

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """Nothing is left to chance after this, so a second replica can give the same answer."""

    parse: "Callable[[Call], Parsed]"  # its protocol's; a module's function, as it may run in another process
    body: bytes
    tenant: str | None
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    spare_seed: int = field(default_factory=lambda: secrets.randbits(62))


class Chunk(NamedTuple):
    choice: int | None  # None for what belongs to all of them
    data: Json


class ReplyContext(NamedTuple):
    call_id: str
    created: int
    model: str
    prompt_tokens: Sequence[int]  # for each choice
    prompt_text: Callable[[int], str]  # of a choice, if its prompt is raw
    bytes_of: Callable[[int], bytes]  # of a token


class Reply(Protocol):
    """Either `whole` is called, or `opening` and then `chunks`."""

    def opening(self) -> list[Chunk]: ...

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]: ...

    def whole(self, events: Sequence[Token | Finished]) -> Json: ...


class Parsed(NamedTuple):
    request: GenerationRequest
    streams: bool
    new_reply: Callable[[ReplyContext], Reply]
    conversation: str | None  # the client's name for it, if it gave one


class Answering(Protocol):
    """What the routes stand in front of: one engine, or a cluster."""

    async def describe(self) -> Json:
        """The model, as /v1/models lists it. Raises an ApiError if nothing can answer."""

    async def metrics(self) -> "list[Metric]": ...

    def answer(self, call: Call) -> AsyncGenerator[list[Chunk] | bytes, None]:
        """A stream's chunks, or one whole reply. Raises an ApiError, first if it can. Closing it stops the work."""
