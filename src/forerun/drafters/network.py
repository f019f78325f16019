"""A network as one more source of the `auto` drafter, asked only while its answers are worth their time."""

from collections.abc import Sequence
from time import perf_counter

from forerun import _native
from forerun.core.protocols import DraftNetwork, Query
from forerun.core.request import Request
from forerun.core.tree import Tree
from forerun.drafters.auto import AutoDrafter, Use

_MAX_ROUNDS = 6
_WIDTH = 6  # new nodes of one request in a round
_LEAST_REACH = 1.7  # of a node that the network runs on, in units of the least that its children can use
_ROWS_PER_PASS = 8  # a pass with so many more rows takes twice as long
_MEMORY = 0.99  # for each round
_PROBING_SHARE = 0.005  # of the time goes to rounds that seem not to pay, in case that has changed
_TRUST = 0.6  # in the expected gain; from 0.35 to 1 measures alike


class NetworkDrafter(AutoDrafter):
    """Each round grows the tree, and runs the network on its likeliest new nodes, whichever source drafted them.

    What a round adds to the expected tokens is about proportional to its *doubt*: the chance of reaching its nodes and
    there being wrong. That proportion, and the time of a round, are learned from the rounds so far.
    """

    refines = True

    def __init__(self, vocab_size: int, network: DraftNetwork, *, table: bool = True) -> None:
        super().__init__(vocab_size, Use.ALL | Use.DRAFT_MODEL, table=table)
        self._network = network
        self._gain, self._doubt = 4.0, 8.0  # of the recent rounds; hopeful at first
        self._row_seconds = 0.0
        self._credit = 0.0  # seconds that probing may take

    def refine(self, requests: Sequence[Request], nodes: int, floor: float, token_seconds: float) -> list[Tree]:
        drafts = [self._begin(request) for request in requests]
        last_doubt = last_surplus = 0.0
        self._credit = min(self._credit + _PROBING_SHARE * token_seconds, 1)
        for finished in range(_MAX_ROUNDS + 1 if nodes > 1 else 0):
            found = [draft.expand(nodes, floor, _LEAST_REACH * floor, _WIDTH) for draft in drafts]
            doubt, surplus = sum(one[2] for one in found), sum(one[3] for one in found)
            if finished:
                self._gain = _MEMORY * self._gain + surplus - last_surplus
                self._doubt = _MEMORY * self._doubt + last_doubt
            queries = [Query(request, *one[:2]) for request, one in zip(requests, found, strict=True)]
            if finished == _MAX_ROUNDS or not self._run_if_worth(queries, drafts, doubt, token_seconds, not finished):
                break
            last_doubt, last_surplus = doubt, surplus
        return [Tree(*draft.grow(nodes, floor)) for draft in drafts]

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._network.forget(request)

    def _run_if_worth(
        self, queries: list[Query], drafts: list[_native.Draft], doubt: float, token_seconds: float, first: bool
    ) -> bool:
        rows = _ROWS_PER_PASS + sum(len(query.tokens) for query in queries)
        unread = sum(self._network.unread(query.request) for query in queries) if first else 0
        if not doubt:
            return False
        # Catching up is left out of the price: it serves the later steps too.
        if _TRUST * self._gain / self._doubt * doubt * token_seconds < rows * self._row_seconds:
            if not first or self._credit < (rows + unread) * self._row_seconds:
                return False
            self._credit = 0
        start = perf_counter()
        top, row = self._network.rank([query for query in queries if query.tokens]), 0
        seconds = (perf_counter() - start) / (rows + unread)
        self._row_seconds += (
            (min(seconds, 2 * self._row_seconds) - self._row_seconds) / 8 if self._row_seconds else seconds
        )
        for draft, query in zip(drafts, queries, strict=True):
            own = slice(row, row := row + len(query.tokens))
            draft.hint(top.tokens[own], top.probabilities[own])
        return True
