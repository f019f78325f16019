"""What a pass costs on this machine, learned from the passes that decoding makes anyway."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.core.protocols import MAX_ROWS

_NOISE = 0.06  # of one timing
_DRIFT = 0.03  # of the machine's speed, from one pass to the next
_TILT = 0.02  # of all slopes together, as arithmetic and memory are slowed by different neighbours
_TRUSTING_TIMINGS = 64  # over which the trust in an earlier process's shape fades
LEAST_WEIGHT = 0.002
_WEIGHT_RANGE = (-1, 20)
_ABSURD = 30  # a timing that is off by this factor says nothing about the shape

WeightsRead = Callable[[int], float]  # as in Backend


class PassCosts:
    """A Kalman filter over the terms: a constant, the slopes, and thousands of cached tokens for each request and row.

    A change in the machine's speed scales all terms together, so it is not mistaken for a change of shape.
    """

    # The cost is piecewise linear in the rows, with a slope of its own between each two of these.
    knots = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 128, MAX_ROWS])
    forgetting = 1e-4  # the share of the first doubt that returns with each pass
    least_nodes = 16  # that are drafted for a request, to choose from
    tile_rows = 1  # that may come for the price of one

    def __init__(self, shape: Sequence[float] | None = None, weights_read: WeightsRead = lambda rows: 1) -> None:
        """`shape` is that of an earlier process's costs. It may no longer hold, so it is doubted as any first guess."""
        rows, widths = np.arange(MAX_ROWS + 1), np.diff(self.knots)
        ramps = np.clip(rows[:, None] - self.knots[:-1], 0, widths)
        self._terms = np.column_stack([np.ones(len(rows)), ramps, np.zeros(len(rows)), rows])
        self._weights, doubt = self._prior()
        reading = np.diff([weights_read(knot) for knot in self.knots.tolist()]) / widths
        self._weights[1:-2] = np.maximum(self._weights[1:-2], reading)
        self._returning_doubt = self.forgetting * doubt
        if shape is not None:
            known = np.array(shape, np.float64)
            if known.shape != self._weights[1:].shape or not np.array_equal(known, known.clip(*_WEIGHT_RANGE)):
                raise ValueError("this is not the shape of a pass's costs")
            self._weights[1:] = known
        self._covariance = doubt + np.outer(self._weights, self._weights)
        self._known, self.timings = shape is not None, 0
        self._unit = 0.0  # seconds; set by the first timing
        self._random = np.random.default_rng(0)

    @property
    def shape(self) -> list[float]:
        """The terms in units of the constant, which hold however fast the machine is at the moment."""
        return self._weights[1:].tolist()  # type: ignore[no-any-return]

    def wants_plain_step(self) -> bool:
        """It is asked before each step that could have drafts."""
        return False

    def is_trial(self, drafts: int) -> bool:
        """Whether the last curve is so unsure of this size that its timing must not wait."""
        return False

    def curve(self, requests: int, context: float, drafts: int) -> list[float]:
        """The relative cost of a pass with 0, 1, ..., `drafts` draft tokens. `context` is the mean length.

        It is drawn from the curves that the timings leave plausible (Thompson sampling), so sizes in doubt get tried.
        """
        drawn = self._weights + self._shape_doubt() @ self._random.standard_normal(len(self._weights) - 1)
        weights = np.maximum(drawn, LEAST_WEIGHT)
        weights[-2:] *= context / 1000
        costs = self._terms[requests : requests + drafts + 1] @ weights + requests * weights[-2]
        return costs.tolist()  # type: ignore[no-any-return]

    def record(self, requests: int, context: float, rows: int, seconds: float, tokens: float = 0) -> None:
        """`tokens` are those that the pass was expected to give."""
        self.timings += 1
        terms = self._terms[rows].copy()
        terms[-2:] = requests * context / 1000, rows * context / 1000
        weights, covariance = self._weights, self._covariance
        expected = float(terms @ weights)
        size, seconds = max(expected, 1.0), max(seconds, 1e-9)
        if not seconds / _ABSURD < size * self._unit < seconds * _ABSURD:
            self._unit = seconds / size
        observed = seconds / self._unit
        covariance += _DRIFT**2 * weights[:, None] * weights + self._returning_doubt
        covariance[1:, 1:] += _TILT**2 * weights[1:, None] * weights[1:]
        spread = covariance @ terms
        variance = float(terms @ spread) + (_NOISE * min(observed, size)) ** 2
        # A pass that another program interrupted counts for no more than two standard deviations.
        variance *= max(1.0, abs(observed - expected) / (2 * variance**0.5))
        weights += spread * ((observed - expected) / variance)
        covariance -= spread[:, None] * (spread / variance)
        # Keeping the constant at 1, and the rest within reason, keeps the arithmetic sound whatever the clock says.
        scale = min(max(float(weights[0]), 0.5), 2.0)
        self._unit *= scale
        covariance /= scale**2
        np.minimum(np.maximum(weights / scale, _WEIGHT_RANGE[0]), _WEIGHT_RANGE[1], out=weights)
        weights[0] = 1
        if covariance.trace() > 1e4:
            self._covariance = self._returning_doubt / self.forgetting

    def _prior(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """A typical CPU in units of the constant, and doubt wide enough for any other."""
        slopes = np.interp(self.knots[:-1], [1, 4, 8], [0.06, 0.08, 0.12])
        apart = np.abs(np.subtract.outer(np.arange(len(slopes)), np.arange(len(slopes))))
        doubt = np.diag([0.01**2, *np.zeros_like(slopes), 0.15**2, 0.02**2])
        doubt[1:-2, 1:-2] = 0.12**2 + 0.04**2 * 0.7**apart
        return np.array([1, *slopes, 0.1, 0.01]), doubt

    def _shape_doubt(self) -> NDArray[np.float64]:
        """A factor of the covariance, without the part that scales all terms together."""
        trust = min(self.timings / _TRUSTING_TIMINGS, 1) if self._known else 1
        return np.linalg.cholesky(self._covariance)[:, 1:] * trust
