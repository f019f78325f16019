"""How many draft tokens each step verifies: as many as make tokens come fastest, which may be none."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

from forerun.core.costs import PassCosts
from forerun.core.protocols import Drafter
from forerun.core.request import Request
from forerun.core.tree import Tree

_MOST_NODES = 128  # in one request's tree
_MOST_DRAFT_TOKENS = 256  # in one step
_LEAD_TOKENS = 12  # a request this far ahead of another is e times less likely to end last
_TIMINGS_AT_ONCE = 6
_SPEED_UP_STEPS = 16
_NEAR_ROWS = 16  # the rows past the roots by which a row's cost is judged


def _fitted(trees: Sequence[Tree], requests: Sequence[Request]) -> list[Tree]:
    return [tree.within(request.room) for tree, request in zip(trees, requests, strict=True)]


def _row_share(costs: Sequence[float], requests: int) -> float:
    """The cost of the cheapest further row, as a share of what a token costs with no drafts."""
    cheapest_row = min((costs[rows] - costs[0]) / rows for rows in range(1, _NEAR_ROWS + 1))
    return min(requests * cheapest_row / costs[0], 1.0)


def _prices(costs: Sequence[float], requests: int, speed_up: float) -> list[float]:
    """The tokens that decoding makes in the time of each further node of a tree, if all trees grow alike."""
    prices = [(more - less) / costs[0] * speed_up for less, more in pairwise(costs[::requests][:_MOST_NODES])]
    return prices + prices[-1:] * (_MOST_NODES - len(prices))


def token_values(requests: Sequence[Request], row_share: float) -> list[float]:
    """What one more token is worth to each request. To one that is alone, it is worth 1.

    It saves a row, which is `row_share` of its cost. It saves the rest, the pass itself, only if it is
    the request that its cohort will be waiting for: most likely the one with the shortest answer so far.
    Even then another may lag just as much, so a cohort of n is credited with the root of n passes, not n.
    """
    if len(requests) == 1:
        return [1.0]
    cohorts = defaultdict(list)
    for request in requests:
        cohorts[request.cohort].append(request)
    values = {}
    for cohort in cohorts.values():
        lengths = [request.stats.decoded_tokens for request in cohort]
        lags = [math.exp((min(lengths) - length) / _LEAD_TOKENS) for length in lengths]
        for request, lag in zip(cohort, lags, strict=True):
            values[request] = row_share + (1 - row_share) * math.sqrt(len(cohort)) * lag / sum(lags)
    return [values[request] for request in requests]


def _prune(trees: Sequence[Tree], values: Sequence[float], costs: Sequence[float]) -> tuple[list[Tree], float]:
    """The parts of the trees that make tokens come fastest, and their expected speed-up."""
    drafts = sorted((-reach * values[index], index) for index, tree in enumerate(trees) for reach in tree.reach[1:])
    tokens = accumulate((-value for value, _ in drafts), initial=float(len(trees)))
    rates = [expected / cost for expected, cost in zip(tokens, costs, strict=False)]
    taken = rates.index(max(rates))
    sizes = [1] * len(trees)
    for _, index in drafts[:taken]:
        sizes[index] += 1
    return [tree.best(size) for tree, size in zip(trees, sizes, strict=True)], rates[taken] / rates[0]


def _prune_evenly(trees: Sequence[Tree], values: Sequence[float], costs: Sequence[float]) -> tuple[list[Tree], float]:
    """As `_prune`, for a back end that pads every tree to the largest."""
    gains = [
        sum(tree.reach[node] * value for tree, value in zip(trees, values, strict=True) if node < len(tree))
        for node in range(1, max(map(len, trees)))
    ]
    tokens = accumulate(gains, initial=float(len(trees)))
    rates = [expected / cost for expected, cost in zip(tokens, costs[:: len(trees)], strict=False)]
    taken = rates.index(max(rates))
    return [tree.best(1 + taken) for tree in trees], rates[taken] / rates[0]


class FixedBudget:
    """The same tree size at every step, for study."""

    gain = 0.0

    def __init__(self, nodes: int) -> None:
        self.least_nodes = nodes

    def draft(self, drafter: Drafter, requests: Sequence[Request], beside_prompt: bool) -> list[Tree]:
        nodes = self.least_nodes
        drafter.run_networks(requests, nodes, 0.0, [0.0] * nodes)
        return _fitted(drafter.propose(requests, nodes, 0.0), requests)

    def record(self, pass_seconds: float) -> None:
        pass


class AdaptiveBudget:
    """All requests' drafts compete by reach, up to where expected tokens per second peak."""

    least_nodes = 1

    def __init__(
        self, costs: PassCosts | None = None, *, padded: bool = False, max_drafts: int = _MOST_DRAFT_TOKENS
    ) -> None:
        self.gain = 0.0  # the tokens that the last trees were expected to add, less the cost of their rows
        self._padded, self._max_drafts = padded, min(max_drafts, _MOST_DRAFT_TOKENS)
        self._costs = costs or PassCosts()
        self._largest = 1  # the last step's largest tree
        self._speed_up = 1.0  # of the recent steps, as expected
        self._step = (0, 0.0, 0)  # the last step's requests, context and rows
        self._tokens = 0.0  # that it was expected to give
        self._timings: list[tuple[int, float, int, float, float]] = []  # that the costs have yet to learn
        self._curve: list[float] = []
        self._prices: list[float] = []
        self._curve_for: tuple[int, int] | None = None

    def draft(self, drafter: Drafter, requests: Sequence[Request], beside_prompt: bool) -> list[Tree]:
        if beside_prompt:  # its rows have taken all that were cheap
            return drafter.propose(requests, 1, 0.0)
        count = len(requests)
        context = sum(len(request.tokens) for request in requests) / count
        if self._costs.wants_plain_step():
            self._step, self._tokens, self.gain = (count, context, count), count, 0
            return drafter.propose(requests, 1, 0.0)
        nodes = min(max(self._costs.least_nodes, 2 * self._largest), _MOST_NODES)
        if self._curve_for != (load := (count, int(context) // 64)):
            self._curve, self._curve_for = self._costs.curve(count, context, self._max_drafts), load
            self._prices = _prices(self._curve, count, self._speed_up)
        row_share = _row_share(self._curve, count)
        values = token_values(requests, row_share)
        floor, prune = row_share / max(values) / self._costs.tile_rows, _prune_evenly if self._padded else _prune

        drafter.run_networks(requests, nodes, floor, self._prices[:nodes])
        trees, speed_up = prune(_fitted(drafter.propose(requests, nodes, floor), requests), values, self._curve)
        sizes = [len(tree) for tree in trees]
        self._tokens = sum(sum(tree.reach) for tree in trees)
        self._largest, self.gain = max(sizes), self._tokens * (1 - 1 / speed_up)
        self._speed_up += (speed_up - self._speed_up) / _SPEED_UP_STEPS
        self._step = count, context, count * self._largest if self._padded else sum(sizes)
        return trees

    def record(self, pass_seconds: float) -> None:
        """The time of the last drafted step's pass, unless it was shared with a prompt."""
        self._timings.append((*self._step, pass_seconds, self._tokens))
        # A pass leaves the CPU's caches cold, so several updates in a row cost little more than one.
        is_due = len(self._timings) >= min(self._costs.timings // 8, _TIMINGS_AT_ONCE)
        if is_due or self._costs.is_trial(self._step[2] - self._step[0]):
            while self._timings:
                self._costs.record(*self._timings.pop(0))
            self._curve_for = None


Budget = FixedBudget | AdaptiveBudget
