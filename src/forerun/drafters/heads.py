"""Drafting with trained heads, alone or as one more source of the `auto` drafter."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from forerun import _native
from forerun.core.protocols import MAX_ROWS, Feed, Heads, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Tree
from forerun.drafters.auto import AutoDrafter, Use

_BACKLOG = 24  # hidden states kept while the heads are skipped; catching up on all would undo the saving
_LEAST_WIDTH = 4  # nodes of a level that the heads may follow up; so many rows cost little more than one
_LEAST_REACH = 0.6  # of a level's nodes together, for the heads to be asked where other sources can answer


@dataclass
class _HeadsState:
    """How far the heads have followed one request."""

    cache: Any
    positions: list[int] = field(default_factory=list)  # those in the cache
    waiting: list[Floats] = field(default_factory=list)  # the states of the positions just before `end`
    end: int = 0

    def add(self, request: Request, states: Floats) -> None:
        self.waiting.extend(states)
        self.end += len(states)
        if self.end > request.prompt_length:
            del self.waiting[: -max(len(states), _BACKLOG)]

    def take(self, request: Request, *, with_last: bool) -> tuple[Feed[Any], list[Floats]]:
        """The waiting states as a run for the heads. The last is the one that they draft from."""
        first, count = self.end - len(self.waiting), len(self.waiting) - (not with_last)
        states, self.waiting = self.waiting[:count], self.waiting[count:]
        self.positions += range(first, first + count)
        return Feed.chain(self.cache, request.tokens[first + 1 : first + count + 1], int(with_last)), states


class HeadsDrafter(AutoDrafter):
    reads_states = True

    def __init__(self, vocab_size: int, heads: Heads[Any], *, alone: bool, table: bool = True) -> None:
        super().__init__(vocab_size, Use.NOISE if alone else Use.ALL, table=table)
        self.refines = not alone
        self._heads = heads
        self._states: dict[Request, _HeadsState] = {}

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return super().propose(requests, nodes, floor) if self.refines else self.refine(requests, nodes, floor)

    def refine(self, requests: Sequence[Request], nodes: int, floor: float, token_seconds: float = 0) -> list[Tree]:
        drafts = [self._begin(request) for request in requests]
        if nodes > 1:
            self._hint(drafts, self._start(requests), nodes, floor)
        return [Tree(*draft.grow(nodes, floor)) for draft in drafts]

    def observe_states(self, request: Request, states: Floats) -> None:
        if request not in self._states:
            self._states[request] = _HeadsState(self._heads.open())
        self._states[request].add(request, states)
        if self._states[request].end <= request.prompt_length:
            self._catch_up(request)

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._states.pop(request, None)

    def snapshot(self, request: Request) -> _HeadsState | None:
        return self._states.get(request)

    def resume(self, request: Request, snapshot: _HeadsState, length: int) -> None:
        kept = bisect_left(snapshot.positions, length)
        waiting = snapshot.waiting[: max(0, length - snapshot.end + len(snapshot.waiting))]
        self._states[request] = _HeadsState(
            self._heads.fork(snapshot.cache, kept), snapshot.positions[:kept], waiting, length
        )

    def _catch_up(self, request: Request) -> None:
        run, states = self._states[request].take(request, with_last=False)
        if states:
            self._heads.start([run], np.array(states))

    def _start(self, requests: Sequence[Request]) -> TopK:
        if sum(len(self._states[request].waiting) for request in requests) > MAX_ROWS:
            for request in requests:
                self._catch_up(request)
        taken = [self._states[request].take(request, with_last=True) for request in requests]
        return self._heads.start([run for run, _ in taken], np.array([row for _, rows in taken for row in rows]))

    def _hint(self, drafts: list[_native.Draft], top: TopK, nodes: int, floor: float) -> None:
        """Gives the drafts the heads' candidates, level by level, for the nodes that are likely to get children."""
        width = min(max(_LEAST_WIDTH, nodes // 4), MAX_ROWS // len(drafts))
        counts = [1] * len(drafts)
        for level in range(1, self._heads.depth + 1):
            parents: list[int] = []
            tokens: list[int] = []
            first, total = 0, 0.0
            for index, (draft, count) in enumerate(zip(drafts, counts, strict=True)):
                if not count:
                    continue
                draft.hint(top.tokens[first : first + count], top.probabilities[first : first + count])
                if level < self._heads.depth:
                    places, drafted, reach = draft.deepen(min(nodes - 1, width * level + 1), 1.5 * floor, width)
                    parents += (first + place for place in places)
                    tokens += drafted
                    counts[index], total = len(drafted), total + reach
                first += count
            if not tokens or (self.refines and total < _LEAST_REACH):
                return
            top = self._heads.descend(parents, tokens)
