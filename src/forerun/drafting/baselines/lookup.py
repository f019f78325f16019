"""Prompt lookup, the baseline: what followed the last time that the text ended this way."""

from collections.abc import Sequence

from forerun.core.protocols import Drafter, TopK
from forerun.core.request import Request
from forerun.core.tree import Source, Tree

_LONGEST_KEY = 3
_LONGEST_RATED = 6


class _Index:
    """Where each run of up to three tokens last ended."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """Where the longest earlier occurrence of the ending ends, and its length."""
        for end in range(self._indexed + 1, len(tokens)):
            for length in range(1, min(_LONGEST_KEY, end) + 1):
                self._ends[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens) - 1
        for length in range(min(_LONGEST_KEY, len(tokens)), 0, -1):
            if end := self._ends.get(tuple(tokens[-length:]), 0):
                while length < min(_LONGEST_RATED, end) and tokens[end - length - 1] == tokens[-length - 1]:
                    length += 1
                return end, length
        return 0, 0


class LookupDrafter(Drafter):
    def __init__(self) -> None:
        self._indexes: dict[Request, _Index] = {}
        self._proposed: dict[Request, tuple[int, int]] = {}  # the last first draft token, and its match's length
        self._hit_rates = [0.0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8]  # by the match's length; they follow what is seen

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return [self._chain(request, nodes, floor) for request in requests]

    def _chain(self, request: Request, nodes: int, floor: float) -> Tree:
        tokens = request.tokens
        tree = Tree.root(tokens[-1])
        end, length = self._indexes.setdefault(request, _Index()).match(tokens)
        if length:
            self._proposed[request] = tokens[end], length
            for depth in range(nodes - 1):
                reach = tree.reach[-1] * self._hit_rates[min(length + depth, _LONGEST_RATED)]
                if reach < floor:
                    break
                # A copy that reaches the text's end goes round again, as a loop does.
                tree.add(tokens[end + depth % (len(tokens) - end)], depth, reach, Source.COPIED)
        return tree

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        if request not in self._proposed:
            return
        first, length = self._proposed.pop(request)
        for depth, (drafted, token) in enumerate(
            zip([first, *tree.tokens[2:]], request.tokens[-len(path) :], strict=False)
        ):
            rated = min(length + depth, _LONGEST_RATED)
            self._hit_rates[rated] += ((drafted == token) - self._hit_rates[rated]) / 32

    def forget(self, request: Request) -> None:
        self._indexes.pop(request, None)
        self._proposed.pop(request, None)
