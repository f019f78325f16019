"""What a pass costs on this machine, learned from the passes that decoding makes anyway."""

import numpy as np
from numpy.typing import NDArray

from forerun.core.protocols import MAX_ROWS

# The cost is piecewise linear in the rows, with a slope of its own between each two of these.
_KNOTS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 48, 64, 128, MAX_ROWS])
_RAMPS = np.clip(np.arange(MAX_ROWS + 1)[:, None] - _KNOTS[:-1], 0, np.diff(_KNOTS))
# The terms: a constant, the slopes, thousands of cached tokens, and the same for every row.
_TERMS = np.column_stack([np.ones(MAX_ROWS + 1), _RAMPS, np.zeros(MAX_ROWS + 1), np.arange(MAX_ROWS + 1)])

_NOISE = 0.05  # of one timing
_DRIFT = 0.03  # of the machine's speed, from one pass to the next
_FORGETTING = 2e-5  # the share of the first uncertainty that returns with each pass
_LEAST_SLOPE = 0.002


def _prior() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A typical CPU in units of a one-row pass, and doubt wide enough for any other machine."""
    slopes = np.interp(_KNOTS[:-1], [1, 4, 8], [0.04, 0.06, 0.1])
    apart = np.abs(np.subtract.outer(np.arange(len(slopes)), np.arange(len(slopes))))
    covariance = np.diag([0, *np.zeros_like(slopes), 0.15**2, 0.02**2])
    covariance[1:-2, 1:-2] = 0.07**2 * (0.4 + 0.5 * 0.7**apart + 0.1 * (apart == 0))
    return np.array([1, *slopes, 0.1, 0.01]), covariance


class PassCosts:
    """A Kalman filter over the terms above.

    A change in the machine's speed scales all terms together, so it is not mistaken for a change of shape.
    """

    def __init__(self) -> None:
        self._weights, self._doubt = _prior()
        self._covariance = self._doubt + np.outer(self._weights, self._weights)
        self._unit = 0.0  # seconds; set by the first timing
        self.samples = 0

    def curve(self, requests: int, context: float, guesses: int, prompt_rows: int = 0) -> list[float]:
        """Seconds for a pass with 0, 1, ..., `guesses` guesses. `context` is the requests' mean length.

        A prompt's rows use up the cheap ones, but their own time is not the guesses' concern.
        """
        weights = np.maximum(self._weights, _LEAST_SLOPE * abs(self._weights[0])) * (self._unit or 1)
        weights[-2:] *= context / 1000
        seconds = _TERMS[requests + prompt_rows :][: guesses + 1] @ weights
        seconds += _TERMS[requests] @ weights + requests * weights[-2] - seconds[0]
        return seconds.tolist()  # type: ignore[no-any-return]

    def record(self, requests: int, context: float, rows: int, seconds: float) -> None:
        terms = _TERMS[rows].copy()
        terms[-2:] = requests * context / 1000, rows * context / 1000
        weights, covariance = self._weights, self._covariance
        expected = float(terms @ weights)
        self._unit = self._unit or seconds / expected
        observed = seconds / self._unit
        covariance += _DRIFT**2 * weights[:, None] * weights + _FORGETTING * weights[0] ** 2 * self._doubt
        spread = covariance @ terms
        variance = float(terms @ spread) + (_NOISE * min(observed, abs(expected))) ** 2
        # A pass that another program interrupted counts for no more than two standard deviations.
        variance *= max(1.0, abs(observed - expected) / (2 * variance**0.5))
        weights += spread * ((observed - expected) / variance)
        covariance -= spread[:, None] * (spread / variance)
        self.samples += 1
