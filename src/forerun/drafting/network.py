"""What every network that drafts must do, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forerun.core.protocols import MAX_ROWS, Feed, Follower, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Source


class Query(NamedTuple):
    """New nodes of a request's tree. Parents count all the nodes so far, and -1 starts a new tree at its root."""

    request: Request
    parents: list[int]
    tokens: list[int]


class StoredState(NamedTuple):
    """What a network has made of a text, in a form that can be written to the disk. It will not change any more."""

    key: str  # the network's
    cache: Any
    positions: list[int]  # of the model's states that the cache holds
    waiting: Floats  # [position, channel]: the states just before `end`, which it has yet to read
    end: int


class DraftNetwork(Follower, ABC):
    """It ranks the tokens after any node of a tree. One serves the requests of all tenants."""

    name: str
    source: Source
    needs_parents: bool = False  # whether a node's parent must be from an earlier query
    levels: int = 0  # if each level has weights of its own, how many there are. A query then covers one level
    depth: int = 6  # the levels that it is worth asking for
    one_pass: bool = False  # whether the query that starts a tree does nearly all the work for that tree
    likely_gain: float = 0.3  # tokens for each unit of a round's promise, until that has been measured
    token_bytes: int = 0  # of its own cache, which is kept for as long as the model's

    @property
    def key(self) -> str:
        """What decides that cache's content. Empty if it has none that is worth storing."""
        return ""

    @abstractmethod
    def unread(self, request: Request) -> int | None:
        """How many rows' work lies before the request's root. None if it cannot rank that root at all."""

    def catch_up(self, request: Request) -> None:
        """Reads the text before the root now, if anything is unread. Otherwise `rank` does."""

    def open(self) -> Any:
        """An empty cache, if it has a `key`."""

    def stored(self, snapshot: Any) -> StoredState | None:
        return None

    def restored(self, state: StoredState) -> Any:
        """As a snapshot."""

    def rows(self, queries: Sequence[Query]) -> int:
        """That `rank` computes for these queries."""
        return sum(len(query.tokens) for query in queries)

    @abstractmethod
    def rank(self, queries: Sequence[Query]) -> TopK:
        """A row for each new node, query after query. Either all queries start a tree, or none does."""


def in_passes(feeds: Sequence[Feed[Any]]) -> Iterator[slice]:
    at_once = MAX_ROWS // max(len(feed.tokens) for feed in feeds)
    return (slice(start, start + at_once) for start in range(0, len(feeds), at_once))
