"""Token Recycling as published (Luo et al., arXiv 2408.08696)."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from forerun.core.protocols import Drafter, TopK
from forerun.core.request import Request
from forerun.core.tree import Source, Tree

# How often the next token had each rank in its predecessor's row, by how that predecessor was reached: as the root,
# by a later rank, by one first rank, and by two or more in a row. benchmarks/recycling_rates.py measures them.
RANK_RATES = (
    (0.454, 0.081, 0.046, 0.024, 0.023, 0.018, 0.017, 0.012),
    (0.374, 0.102, 0.037, 0.037, 0.034, 0.024, 0.021, 0.019),
    (0.455, 0.096, 0.054, 0.031, 0.018, 0.009, 0.008, 0.007),
    (0.502, 0.102, 0.05, 0.035, 0.024, 0.023, 0.013, 0.005),
)
LEVEL_SIZES = (8, 21, 25, 15, 8, 3)
_RANKS = len(RANK_RATES[0])
_FRESH_STEPS = 64  # after which a row is likely to come from another text
_ROW_CREDIT = 0.04  # tokens that later steps gain if such a row is written anew


def _state_after(state: int, rank: int) -> int:
    """The row of RANK_RATES for a node, from its parent's."""
    return 1 if rank else min(max(state, 1) + 1, 3)


def _state_of(path: tuple[int, ...]) -> int:
    return reduce(_state_after, path, 0)


def _template() -> list[tuple[int, ...]]:
    """The root and the likeliest rank paths that fill the paper's levels, best first."""

    def likelihood(path: tuple[int, ...]) -> float:
        return math.prod(RANK_RATES[_state_of(path[:depth])][rank] for depth, rank in enumerate(path))

    levels: list[list[tuple[int, ...]]] = [[()]]
    for size in LEVEL_SIZES:
        children = [(*path, rank) for path in levels[-1] for rank in range(_RANKS)]
        levels.append(sorted(children, key=likelihood, reverse=True)[:size])
    return sorted((path for level in levels for path in level), key=likelihood, reverse=True)


TEMPLATE = _template()
# Each node's parent, that parent's state, and its own rank.
_EDGES = [(TEMPLATE.index(path[:-1]), _state_of(path[:-1]), path[-1]) for path in TEMPLATE[1:]]


class RecyclingDrafter(Drafter):
    top_k = _RANKS

    def __init__(self, vocab_size: int, memory: float = 0.995) -> None:
        self.matrix = np.zeros((vocab_size, self.top_k), np.int32)
        # These only tell the budget what a node is worth; the drafts are the paper's.
        self._written = np.zeros(vocab_size, np.int64)  # at which step; 0 for never
        self._step, self._memory = _FRESH_STEPS, memory
        self._trials = np.full((len(RANK_RATES), 1), 50.0)
        self._hits = self._trials * RANK_RATES

    @property
    def rank_rates(self) -> list[list[float]]:
        return (self._hits / self._trials).tolist()  # type: ignore[no-any-return]

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return [self._fill(request.tokens[-1], nodes, floor) for request in requests]

    def _fill(self, root: int, nodes: int, floor: float) -> Tree:
        """A node is worth its reach, and a little more if it renews a row that is stale."""
        tokens, parents, reach, worth, rates = [root], [-1], [1.0], [1.0], self.rank_rates
        for parent, state, rank in _EDGES[: nodes - 1]:
            token = self.matrix.item(tokens[parent], rank)
            reach.append(reach[parent] * rates[state][rank] if self._written[tokens[parent]] else 0.0)
            renews = reach[-1] > 0 and self._written[token] <= self._step - _FRESH_STEPS and token not in tokens
            worth.append(min(reach[-1] + _ROW_CREDIT * bool(renews), worth[parent]))
            tokens.append(token)
            parents.append(parent)
        tree, places = Tree.root(root), {0: 0}
        for node in sorted(range(1, len(tokens)), key=lambda node: -worth[node]):
            if worth[node] >= floor:
                places[node] = len(tree)
                tree.add(tokens[node], places[parents[node]], worth[node], Source.RECYCLED)
        return tree

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        state = 0
        for token, following in pairwise(request.tokens[-len(path) - 1 :]):
            if not self._written[token]:
                break
            hits = self.matrix[token] == following
            self._hits[state] = self._memory * self._hits[state] + hits
            self._trials[state] = self._memory * self._trials[state] + 1
            state = _state_after(state, int(hits.argmax()))
        # Where a token stands at several nodes, an accepted one wins, and else the likeliest.
        winners = {tree.tokens[node]: node for node in [*reversed(range(len(tree))), *path]}
        self.matrix[list(winners)] = top.tokens[list(winners.values())]
        self._step += 1
        self._written[list(winners)] = self._step
