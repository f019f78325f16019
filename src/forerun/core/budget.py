"""How many draft tokens each step verifies: as many as make tokens come fastest, which may be none."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter

from forerun.core.costs import PassCosts
from forerun.core.protocols import Drafter
from forerun.core.request import Request
from forerun.core.tree import Tree

_MOST_NODES = 128  # in one request's tree
_MOST_DRAFT_TOKENS = 256  # in one step
_LEAD_TOKENS = 12  # a request this far ahead of another is e times less likely to end last
_TIMINGS_AT_ONCE = 6
_RATE_MEMORY = 0.97  # for each step
_MAX_ROW_SHARE = 0.5  # of a token's cost. Above it, better drafts cannot pay even for finding that out
_NEAR_ROWS = 16  # the rows past the roots by which a row's cost is judged


def _fitted(trees: Sequence[Tree], requests: Sequence[Request]) -> list[Tree]:
    return [tree.within(request.room) for tree, request in zip(trees, requests, strict=True)]


def _row_share(costs: Sequence[float], requests: int) -> float:
    """The cost of the cheapest further row, as a share of what a token costs with no drafts."""
    cheapest_row = min((costs[rows] - costs[0]) / rows for rows in range(1, _NEAR_ROWS + 1))
    return min(requests * cheapest_row / costs[0], 1.0)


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


@dataclass(slots=True)
class Backoff:
    """Work that is skipped for some steps while it costs more than it gains, and then tried again."""

    memory: int  # steps
    tolerated_loss: float
    max_skips: int
    gain: float = 0.0  # the recent speed-up less one, with the work's own time counted
    to_skip: int = 0

    def skips(self) -> bool:
        skipping, self.to_skip = self.to_skip > 0, max(0, self.to_skip - 1)
        return skipping

    def record(self, speed_up: float) -> None:
        self.gain += (speed_up - 1 - self.gain) / self.memory
        self.to_skip = min(int(-self.gain / self.tolerated_loss), self.max_skips)


class FixedBudget:
    """The same tree size at every step, for study."""

    def __init__(self, nodes: int) -> None:
        self.least_nodes = nodes

    def draft(self, drafter: Drafter, requests: Sequence[Request], beside_prompt: bool) -> list[Tree] | None:
        return _fitted(drafter.refine(requests, self.least_nodes, 0.0, math.inf), requests)

    def record(self, pass_seconds: float, drafting_seconds: float) -> None:
        pass


class AdaptiveBudget:
    """All requests' drafts compete by reach, up to where expected tokens per second peak."""

    least_nodes = 1

    def __init__(self, costs: PassCosts | None = None, *, may_skip: bool = True, padded: bool = False) -> None:
        self._padded = padded
        self._costs = costs or PassCosts()
        self._largest = 1  # the last step's largest tree
        self._step = (0, 0.0, 0, 1.0)  # the last step's requests, context, rows and expected speed-up
        self._drafting = Backoff(memory=8, tolerated_loss=0.005, max_skips=15 if may_skip else 0)
        # Refining pays best at a light load, and where the rough trees are poor. Each kind of step has its own backoff.
        self._refining = defaultdict[tuple[int, int], Backoff](lambda: Backoff(32, 0.002, max_skips=63, gain=0.05))
        self._refinement: tuple[Backoff, float, float] | None = None  # the last step's, its expected gain, its seconds
        self._weighed_seconds = 0.0  # of the last step's drafting, those that the drafter itself answers for
        self._timings: list[tuple[int, float, int, float]] = []  # that the costs have yet to learn
        self._seconds, self._tokens = 0.0, 1e-9  # of the recent steps, drafting included
        self._expected_tokens = 0.0  # of the last step
        self._curve: list[float] = []
        self._curve_for: tuple[int, int] | None = None

    def draft(self, drafter: Drafter, requests: Sequence[Request], beside_prompt: bool) -> list[Tree] | None:
        """The trees to verify, or None if the drafter skips this step."""
        if beside_prompt:  # its rows have taken all that were cheap
            return drafter.propose(requests, 1, 0.0)
        if self._drafting.skips():
            return None
        count = len(requests)
        context = sum(len(request.tokens) for request in requests) / count
        nodes = min(max(16, 2 * self._largest), _MOST_NODES)
        if self._curve_for != (load := (count, int(context) // 64)):
            self._curve, self._curve_for = self._costs.curve(count, context, _MOST_DRAFT_TOKENS), load
        costs = self._curve
        row_share = _row_share(costs, count)
        values = token_values(requests, row_share)
        floor, prune = row_share / max(values), _prune_evenly if self._padded else _prune

        def pruned(trees: list[Tree]) -> tuple[list[Tree], float]:
            return prune(_fitted(trees, requests), values, costs)

        self._refinement, self._weighed_seconds, token_seconds = None, 0.0, self._seconds / self._tokens
        may_refine = drafter.refines and row_share < _MAX_ROW_SHARE
        if may_refine and drafter.weighs_its_time:
            start = perf_counter()
            trees, speed_up = pruned(drafter.refine(requests, nodes, floor, token_seconds))
            self._weighed_seconds = perf_counter() - start
        else:
            trees, speed_up = pruned(drafter.propose(requests, nodes, floor))
            kind = count.bit_length(), min(int(4 * math.log(speed_up)), 4)
            if may_refine and not (backoff := self._refining[kind]).skips():
                start, rough = perf_counter(), speed_up
                trees, speed_up = pruned(drafter.refine(requests, nodes, floor, token_seconds))
                self._refinement = backoff, speed_up / rough, perf_counter() - start

        sizes = [len(tree) for tree in trees]
        self._largest, self._expected_tokens = max(sizes), sum(sum(tree.reach) for tree in trees)
        self._step = count, context, count * self._largest if self._padded else sum(sizes), speed_up
        return trees

    def record(self, pass_seconds: float, drafting_seconds: float) -> None:
        """The timings of the last drafted step, unless it shared its pass with a prompt."""
        requests, context, rows, speed_up = self._step
        self._timings.append((requests, context, rows, pass_seconds))
        # A pass leaves the CPU's caches cold, so several updates in a row cost little more than one.
        if len(self._timings) >= min(self._costs.timings // 8, _TIMINGS_AT_ONCE):
            while self._timings:
                self._costs.record(*self._timings.pop(0))
            self._curve_for = None
        seconds = pass_seconds + drafting_seconds
        self._seconds = _RATE_MEMORY * self._seconds + seconds
        self._tokens = _RATE_MEMORY * self._tokens + self._expected_tokens
        # A network's reading of a prompt is slow once, and no reason to rest all drafting.
        speed_up *= pass_seconds / max(pass_seconds, seconds - self._weighed_seconds)
        if self._refinement:
            backoff, gain, price = self._refinement
            backoff.record(net_gain := gain * (1 - price / seconds))
            speed_up /= min(max(net_gain, 1e-3), 1)  # a loss by refining is no reason to skip the rough trees too
        self._drafting.record(speed_up)


Budget = FixedBudget | AdaptiveBudget
