"""One HTTP request on its way through the server, and what a protocol must supply for it."""

import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from forerun.chat.events import Finished, Progress, Token
from forerun.chat.request import GenerationRequest
from forerun.config import GenerationConfig
from forerun.core.request import Stats
from forerun.models.encoders import Task

if TYPE_CHECKING:
    from prometheus_client import Metric

    from forerun.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Stored(NamedTuple):
    """A response that a later request may name. Both parts are JSON."""

    call_id: str
    response: bytes
    items: bytes  # of its conversation, its own output included


@dataclass(frozen=True)
class Call:
    """Nothing is left to chance after this, so a second replica can give the same answer."""

    parse: "Callable[[Call], Parsed] | None"  # its protocol's; a module's function, as it may run in another process
    body: bytes
    tenant: str | None
    inspects: bool = False  # its route never needs a pass of the model
    stored: Mapping[str, Stored] = field(default_factory=dict)  # what the body may name, by its call's id
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    spare_seed: int = field(default_factory=lambda: secrets.randbits(62))
    cut: int | None = None  # where its conversation begins, once that has been decided
    unused: Sequence[str] = ()  # fields that its protocol takes, and the router cannot follow
    honoured: Sequence[str] = ()  # and the other way round
    task: Task = "completion"  # of the model that it needs
    parse_inputs: Callable[[bytes], Any] | None = None  # in place of `parse`, for the other tasks

    @property
    def size(self) -> int:
        """The bytes that parsing it may read."""
        return len(self.body) + sum(len(one.response) + len(one.items) for one in self.stored.values())

    def parsed(self) -> "Parsed":
        assert self.parse
        return self.parse(self)

    def all_unused(self, names: Sequence[str]) -> list[str]:
        """With its protocol's."""
        return [*self.unused, *(name for name in names if name not in self.honoured)]


class Chunk(NamedTuple):
    choice: int | None  # None for what belongs to all of them
    data: Json
    incidental: bool = False  # another replica's answer need not have it


class Unused(NamedTuple):
    names: Sequence[str]  # of the request's fields that change nothing here


class Ping(NamedTuple):
    data: Json  # a chunk that says nothing, and may be sent any number of times


# An answer yields Unused first. Then come a stream's chunks, or one whole body. Stored comes before their end.
Part = Unused | Ping | Stored | list[Chunk] | bytes


class ReplyContext(NamedTuple):
    call_id: str
    created: int
    model: str
    config: GenerationConfig
    prompts: Sequence[Sequence[int]]  # one for each choice
    stats: Sequence[Stats]  # likewise, and as they stand
    prompt_text: Callable[[int], str]  # of a choice
    bytes_of: Callable[[int], bytes]  # of a token
    tokenizer: "Tokenizer"
    truncated: Json = {}  # noqa: RUF012 (what the reply says, if old turns have been left out)


class Reply(Protocol):
    """Either `whole` is called, or `opening` and then `chunks`."""

    stored: Stored | None = None  # once the answer has ended

    def opening(self) -> list[Chunk]:
        return []

    def ping(self) -> Json | None:
        """If the protocol's clients need more than its wire's."""
        return None

    def progress(self, event: Progress) -> list[Chunk]:
        return []

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]: ...

    def whole(self, events: Sequence[Token | Finished]) -> Json | list[Json]:
        """A function may stand for a large part, which is then made only while it is encoded."""


class Generate(NamedTuple):
    streams: bool
    new_reply: Callable[[ReplyContext], Reply]
    interval: float = 0  # seconds that tokens are gathered for, before their chunks are sent together


class Inspect(NamedTuple):
    """The reply needs the prompts and the tokenizer, and no pass of the model."""

    reply: Callable[[ReplyContext], Json]


class Parsed(NamedTuple):
    request: GenerationRequest
    plan: Generate | Inspect
    unused: Sequence[str]
    conversation: str | None = None  # the client's name for it, if it gave one
    truncates: bool = False  # whether its oldest turns are to go, if it is too long


class About(NamedTuple):
    name: str
    created: int
    max_context: int
    max_batch: int
    architecture: str
    file_format: str
    bytes: int  # of its files
    parameters: int  # 0 if that is not known
    quantisation: str
    disk_cache: bool
    expires: float | None = math.inf  # when it will be unloaded; None if it is not loaded
    template: str | None = None  # None until its tokenizer has been read, which tells the rest too
    thinks: bool = False
    infills: bool = False
    defaults: Json = {}  # noqa: RUF012 (of sampling, and stop strings)
    system: str = ""
    task: Task = "completion"


class Answering(Protocol):
    """What the routes stand in front of: one process's models, or a cluster."""

    async def models(self) -> list[About]:
        """Raises an ApiError if nothing can answer."""

    async def describe(self, name: str = "", *, loads: bool = False) -> About:
        """The one that would answer for this name, with its template. Its context is exact once it `loads`."""

    async def metrics(self, tenant: str | None) -> "list[Metric]":
        """The tenant's own, and those of the process."""

    def answer(self, call: Call) -> AsyncGenerator[Part, None]:
        """Raises an ApiError, first if it can. Closing it stops the work."""
