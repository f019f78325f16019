"""Drafting with trained heads, alone or as one more source of the `auto` drafter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun import _native
from forerun.core.protocols import MAX_ROWS, Heads, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Tree
from forerun.drafters.auto import AutoDrafter, Use
from forerun.drafters.trail import Trail

_BACKLOG = 24  # hidden states kept while the heads are skipped; catching up on all would undo the saving
_LEAST_WIDTH = 4  # nodes of a level that the heads may follow up; so many rows cost little more than one
_LEAST_REACH = 0.6  # of a level's nodes together, for the heads to be asked where other sources can answer


class HeadsDrafter(AutoDrafter):
    reads_states = True

    def __init__(self, vocab_size: int, heads: Heads[Any], *, alone: bool, table: bool = True) -> None:
        super().__init__(vocab_size, Use.NOISE if alone else Use.ALL, table=table)
        self.refines = not alone
        self._heads = heads
        self._trails: dict[Request, Trail] = {}

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return super().propose(requests, nodes, floor) if self.refines else self.refine(requests, nodes, floor)

    def refine(self, requests: Sequence[Request], nodes: int, floor: float, token_seconds: float = 0) -> list[Tree]:
        drafts = [self._begin(request) for request in requests]
        if nodes > 1:
            self._hint(drafts, self._start(requests), nodes, floor)
        return [Tree(*draft.grow(nodes, floor)) for draft in drafts]

    def observe_states(self, request: Request, states: Floats) -> None:
        if request not in self._trails:
            self._trails[request] = Trail(self._heads.open())
        trail = self._trails[request]
        trail.add(states, len(states) + _BACKLOG if trail.end < request.prompt_length else max(len(states), _BACKLOG))
        if trail.end <= request.prompt_length:
            self._catch_up(request)

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._trails.pop(request, None)

    def snapshot(self, request: Request) -> Trail | None:
        return self._trails.get(request)

    def resume(self, request: Request, snapshot: Trail, length: int) -> None:
        self._trails[request] = snapshot.cut(length, self._heads.fork)

    def _catch_up(self, request: Request) -> None:
        run, states = self._trails[request].take(request, with_last=False)
        if states:
            self._heads.start([run], np.array(states))

    def _start(self, requests: Sequence[Request]) -> TopK:
        if sum(len(self._trails[request].waiting) for request in requests) > MAX_ROWS:
            for request in requests:
                self._catch_up(request)
        taken = [self._trails[request].take(request, with_last=True) for request in requests]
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
