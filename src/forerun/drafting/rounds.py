"""The one loop in which a network works on the trees of a step, for as long as the gate finds that worth its time."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from forerun import _native
from forerun.core.gate import Account, Gate
from forerun.core.request import Request
from forerun.drafting.acceptance import AcceptanceWatch
from forerun.drafting.network import DraftNetwork, Query

_LEAST_WIDTH = 4  # new nodes of one request in a round. So many rows cost little more than one
_FIXED_ROWS = 8  # a network's pass with so many rows takes twice as long as an empty one. So few unread rows ride along
# The share of a round's expected gain that counts. A tree is picked by the very estimates that then judge it.
_TRUST = 0.6
_LIKELY_ROW_COST = 1 / 32  # in tokens, of a row of catching up, until that has been measured


class _Expansion(NamedTuple):
    parents: list[int]  # of the nodes that the network should run on next
    tokens: list[int]
    promise: float  # a network helps only where a node is likely to be reached and its draft is likely to be wrong
    gain: float  # tokens that the last round added to the tree, less the price of their rows


def _queries(found: Mapping[Request, _Expansion]) -> list[Query]:
    return [Query(request, one.parents, one.tokens) for request, one in found.items() if one.tokens]


class Rounds:
    """Each round grows the trees, and runs the network once on their likeliest new nodes, whoever drafted those."""

    def __init__(self, network: DraftNetwork, gate: Gate, watch: AcceptanceWatch | None = None) -> None:
        self.network, self._gate, self._watch = network, gate, watch
        self._round, self._catching_up = Account(gain=network.likely_gain), Account(gain=1, cost=_LIKELY_ROW_COST)
        self._missed = WeakKeyDictionary[Request, float]()  # tokens that rounds would have gained it meanwhile

    def may_pay(self, batch: int) -> bool:
        """Whether a very promising round would be admitted. On a tiny model, even looking for one costs too much."""
        return self._gate.admits(self._round, batch, _FIXED_ROWS + _LEAST_WIDTH * batch)

    def run(self, drafts: Mapping[Request, _native.Draft], nodes: int, floor: float, prices: Sequence[float]) -> None:
        """Adds the network's rankings to the drafts."""
        network, gate = self.network, self._gate
        width = nodes if network.one_pass else max(_LEAST_WIDTH, nodes // 5)

        def expand(requests: Sequence[Request], level: int) -> dict[Request, _Expansion]:
            rules = prices, width, network.needs_parents, level if network.levels else -1
            return {request: _Expansion(*drafts[request].expand(nodes, floor, *rules)) for request in requests}

        found = expand(list(drafts), 0)
        unread = {request: self._unread(request, one, len(drafts)) for request, one in found.items() if one.tokens}
        found = {request: found[request] for request, rows in unread.items() if rows is not None}
        riding = sum(filter(None, unread.values()))
        # The gate decides on each round, or on all together if the first is the only one that costs much.
        rounds = range(network.levels or network.depth + network.one_pass)  # one more shows that a block is too short
        for levels in [rounds] if network.one_pass else [[level] for level in rounds]:
            queries, promise = _queries(found), sum(one.promise for one in found.values())
            size = _FIXED_ROWS + network.rows(queries) + (0 if levels[0] else riding)
            if not (queries and gate.admits(self._round, promise, size)):
                return
            start, gain = perf_counter(), 0.0
            for level in levels:
                self._rank(queries, drafts)
                found = expand([query.request for query in queries], level + 1)
                gain += _TRUST * sum(one.gain for one in found.values())
                if not (queries := _queries(found)):
                    break
            gate.record(self._round, promise, size, gain, perf_counter() - start)

    def _rank(self, queries: Sequence[Query], drafts: Mapping[Request, _native.Draft]) -> None:
        top, row = self.network.rank(queries), 0
        for request, parents, tokens in queries:
            if self._watch and parents[0] < 0:
                self._watch.guess(request, top.tokens[row].tolist())
            drafts[request].add_rankings(*top.part(slice(row, row := row + len(tokens))), self.network.source)

    def _unread(self, request: Request, first: _Expansion, batch: int) -> int | None:
        """The rows that the request's first round must read too. None if it sits this step out.

        Nobody knows how long an answer will be. So the network catches up on a long text only once the rounds that
        the request has missed would have paid for that: a short answer never bears the cost, and a long one soon does.
        """
        gate, rows = self._gate, self.network.unread(request)
        if rows is None or rows <= _FIXED_ROWS:
            return rows
        surplus = gate.surplus(self._round, first.promise, _FIXED_ROWS / batch + len(first.tokens))
        self._missed[request] = missed = self._missed.get(request, 0) + max(surplus, 0)
        # A probe waits until half of the unread text is the answer, as it would be much of a shorter one's time.
        if not gate.admits(self._catching_up, missed, rows, may_probe=2 * request.stats.decoded_tokens >= rows):
            return None
        start = perf_counter()
        self.network.catch_up(request)
        gate.record(self._catching_up, missed, rows, self._missed.pop(request), perf_counter() - start)
        return 0
