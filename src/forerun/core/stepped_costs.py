"""The costs of kernels that work in tiles, or that change with the rows: a GPU's, and llama.cpp's on a CPU.

Such a curve is flat and then jumps, and may even fall where a tile is full. So one size says little about the next.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.core.costs import LEAST_WEIGHT, PassCosts, WeightsRead

_JUMPS = np.array([1, 4, 8, 16, 32, 64])  # after so many rows
# In units of a plain pass, the doubt about all slopes together, each jump, and each size within the first tile.
_SLOPE_DOUBT, _JUMP_DOUBT, _BUMP_DOUBT = 0.3, 0.6, 0.4
_SURE_SPREAD, _MOST_SPREAD = 0.1, 0.4  # of a size's drawn cost, as a logarithm
# Sizes in doubt are tried while drafts have saved time on the whole, or lost very little. That is in plain passes.
_TRYING_SHARE, _MOST_CREDIT, _MOST_DEBT = 0.004, 1, 4
_SUSPECT, _CONFIRMING = 1.3, 2  # times what was expected; the timings that it then takes, and one more on a GPU
_UNTRIED = 1e3  # plain passes, which no tree is worth
_PLAIN_EVERY = 256  # steps, at least
_KNOWN_STEPS, _KNOWN_ROWS = 32, 16  # that an earlier process's shape stands for


class SteppedCosts(PassCosts):
    knots = np.union1d(PassCosts.knots, _JUMPS + 1)
    forgetting = PassCosts.forgetting / 10  # as its first doubt is so much wider
    least_nodes = 32  # enough to see past the next jump
    tile_rows = 4

    def __init__(
        self, shape: Sequence[float] | None = None, weights_read: WeightsRead = lambda rows: 1, *, on_gpu: bool = True
    ) -> None:
        self._on_gpu = on_gpu
        super().__init__(shape, weights_read)
        self._credit, self._spreads = float(_MOST_CREDIT), np.zeros(1)
        self._first_timings: dict[tuple[int, int], list[float]] = {}
        self._steps, self._most_rows = (
            (0, 1 if on_gpu else _KNOWN_ROWS // 2) if shape is None else (_KNOWN_STEPS, _KNOWN_ROWS)
        )

    def wants_plain_step(self) -> bool:
        """Other sizes alone cannot show what the first jump costs. The gaps between these steps double."""
        self._steps += 1
        return not (self._unit or self._known) or self._steps.bit_count() == 1 or not self._steps % _PLAIN_EVERY

    def is_trial(self, drafts: int) -> bool:
        return drafts < len(self._spreads) and self._spreads[drafts] > _SURE_SPREAD

    def curve(self, requests: int, context: float, drafts: int) -> list[float]:
        """One draw moves all sizes, each by its own doubt: with a draw for each, some size would always look cheap.

        No size is offered that is over twice the largest that has been timed.
        """
        terms = self._terms_of(requests, context, drafts)
        costs, least = terms @ self._weights, 1 + LEAST_WEIGHT * np.arange(len(terms)) / requests
        plain = max(costs[0], 1)
        ratios = np.maximum(costs / plain, least)
        spreads = np.linalg.norm((terms - np.outer(costs / plain, terms[0])) @ self._shape_doubt(), axis=1) / plain
        luck = self._random.standard_normal() if self._credit > 0 else 1
        self._spreads = np.minimum(spreads / ratios, _MOST_SPREAD)
        ratios *= np.exp(luck * self._spreads)
        ratios[max(2 * self._most_rows - requests, requests) + 1 :] = _UNTRIED
        ratios[0] = 1
        return (plain * np.maximum(ratios, least)).tolist()  # type: ignore[no-any-return]

    def record(self, requests: int, context: float, rows: int, seconds: float, tokens: float = 0) -> None:
        # A size's first timing weighs much. If it is slow, the pass may have compiled a kernel or been interrupted.
        earlier = self._first_timings.setdefault((requests, int(np.searchsorted(self.knots, rows))), [])
        if len(earlier) < _CONFIRMING + self._on_gpu:
            earlier.append(seconds)
            expected = self._unit * self._terms_of(requests, context, rows - requests)[-1] @ self._weights
            if seconds > _SUSPECT * expected and len(earlier) < _CONFIRMING + self._on_gpu:
                return
            seconds, earlier[:] = min(earlier), [0.0] * (_CONFIRMING + 1)
        self._most_rows = max(self._most_rows, rows)
        super().record(requests, context, rows, seconds)
        plain, own = np.maximum(self._terms_of(requests, context, rows - requests)[[0, -1]] @ self._weights, 1)
        saved = (tokens or requests) / requests - own / plain
        self._credit = float(np.clip(self._credit + _TRYING_SHARE + saved, -_MOST_DEBT, _MOST_CREDIT))

    def _terms_of(self, requests: int, context: float, drafts: int) -> NDArray[np.float64]:
        terms = self._terms[requests : requests + drafts + 1].copy()
        terms[:, -2] = requests
        terms[:, -2:] *= context / 1000
        return terms

    def _prior(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        (weights, doubt), starts = super()._prior(), self.knots[:-1]
        scale = np.where(starts > 8, 0.1, 1) if self._on_gpu else np.ones(len(starts))
        if self._on_gpu:
            weights[1:-2], weights[-1] = 0.04 * scale, 0.001
        bumps = np.diff(np.diag((self.knots > 1) & (self.knots <= 8)) * _BUMP_DOUBT, axis=0)
        slopes = (doubt[1:-2, 1:-2] + _SLOPE_DOUBT**2) * np.outer(scale, scale)
        doubt[1:-2, 1:-2] = slopes + np.diag(np.isin(starts, _JUMPS) * _JUMP_DOUBT**2) + bumps @ bumps.T
        return weights, doubt
