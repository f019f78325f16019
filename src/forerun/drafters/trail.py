"""How far a network that reads the model's hidden states has followed one request."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forerun.core.protocols import Feed
from forerun.core.request import Request
from forerun.core.sampling import Floats


@dataclass
class Trail:
    cache: Any
    positions: list[int] = field(default_factory=list)  # those in the cache
    waiting: list[Floats] = field(default_factory=list)  # the states of the positions just before `end`
    end: int = 0

    def add(self, states: Floats, backlog: int) -> None:
        """Of the states that wait, only the last `backlog` are kept."""
        self.waiting.extend(states)
        self.end += len(states)
        del self.waiting[:-backlog]

    def take(self, request: Request, *, with_last: bool) -> tuple[Feed[Any], list[Floats]]:
        """The waiting states, and the chain of the tokens that followed them. The last is the one to draft from."""
        first, count = self.end - len(self.waiting), len(self.waiting) - (not with_last)
        states, self.waiting = self.waiting[:count], self.waiting[count:]
        self.positions += range(first, first + count)
        return Feed.chain(self.cache, request.tokens[first + 1 : first + count + 1], int(with_last)), states

    def cut(self, length: int, fork: Callable[[Any, int], Any]) -> "Trail":
        """The trail of another request, which shares this one's first `length` positions."""
        kept = bisect_left(self.positions, length)
        waiting = self.waiting[: max(0, length - self.end + len(self.waiting))]
        return Trail(fork(self.cache, kept), self.positions[:kept], waiting, length)
