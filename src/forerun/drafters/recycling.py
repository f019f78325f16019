"""Token Recycling as published (Luo et al., arXiv 2408.08696)."""

import math
from collections.abc import Sequence

import numpy as np

from forerun.core.protocols import Drafter, TopK
from forerun.core.request import Request
from forerun.core.tree import Source, Tree

# How often the next token had each rank in its predecessor's row. docs/benchmarks.md gives the method.
RANK_RATES = (0.287, 0.089, 0.048, 0.031, 0.024, 0.019, 0.015, 0.014)
LEVEL_SIZES = (8, 21, 25, 15, 8, 3)


def _template() -> list[tuple[int, ...]]:
    """The root and the likeliest rank paths that fill the paper's levels, best first."""

    def likelihood(path: tuple[int, ...]) -> float:
        return math.prod(RANK_RATES[rank] for rank in sorted(path))

    levels: list[list[tuple[int, ...]]] = [[()]]
    for size in LEVEL_SIZES:
        children = [(*path, rank) for path in levels[-1] for rank in range(len(RANK_RATES))]
        levels.append(sorted(children, key=likelihood, reverse=True)[:size])
    return sorted((path for level in levels for path in level), key=likelihood, reverse=True)


TEMPLATE = _template()
_EDGES = [(TEMPLATE.index(path[:-1]), path[-1]) for path in TEMPLATE[1:]]  # each node's parent and rank


class RecyclingDrafter(Drafter):
    top_k = len(RANK_RATES)

    def __init__(self, vocab_size: int) -> None:
        self.matrix = np.zeros((vocab_size, self.top_k), np.int32)
        # These only tell the budget what a node is worth; the drafts are the paper's.
        self._written = np.zeros(vocab_size, bool)
        self.rank_hits = [50 * rate for rate in RANK_RATES]
        self.trials = 50.0

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return [self._fill(request.tokens[-1], nodes, floor) for request in requests]

    def _fill(self, root: int, nodes: int, floor: float) -> Tree:
        tokens, parents, reach = [root], [-1], [1.0]
        for parent, rank in _EDGES[: nodes - 1]:
            tokens.append(self.matrix.item(tokens[parent], rank))
            parents.append(parent)
            reach.append(reach[parent] * self.rank_hits[rank] / self.trials if self._written[tokens[parent]] else 0.0)
        tree, places = Tree.root(root), {0: 0}
        for node in sorted(range(1, len(tokens)), key=lambda node: -reach[node]):
            if reach[node] >= floor:
                places[node] = len(tree)
                tree.add(tokens[node], places[parents[node]], reach[node], Source.RECYCLED)
        return tree

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        if self._written[tree.tokens[0]]:
            row, token = self.matrix[tree.tokens[0]].tolist(), request.tokens[-len(path)]
            self.rank_hits = [
                0.995 * hits + (drafted == token) for hits, drafted in zip(self.rank_hits, row, strict=True)
            ]
            self.trials = 0.995 * self.trials + 1
        # Where a token stands at several nodes, an accepted one wins, and else the likeliest.
        winners = {tree.tokens[node]: node for node in [*reversed(range(len(tree))), *path]}
        self.matrix[list(winners)] = top.tokens[list(winners.values())]
        self._written[list(winners)] = True
