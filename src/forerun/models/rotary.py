"""The frequencies of the rotary embedding, and the ways of stretching them over a longer context."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from forerun.checkpoint.metadata import MAX_CONTEXT, Metadata
from forerun.errors import ModelError


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each pair of a head's values that RoPE rotates
    gain: float = 1
    # LongRoPE: in a text of more tokens than `short_context`, every position turns at the long frequencies.
    long_frequencies: tuple[float, ...] = ()
    short_context: int = 0
    # A query is scaled by 1 + `query_growth` * log(1 + the whole periods before its position).
    query_growth: float = 0
    period: int = 1

    @classmethod
    def of(cls, theta: float, width: int) -> "Rotary":
        return cls(tuple((theta ** -(np.arange(0, width, 2) / width)).tolist()))

    def slowed(self, factors: ArrayLike, gain: float = 1) -> "Rotary":
        with np.errstate(all="ignore"):
            frequencies = np.divide(self.frequencies, factors)
        if not np.all((frequencies > 0) & (frequencies < 1e30)):
            raise ModelError("the factors of the rotary embedding must be positive numbers")
        return Rotary(tuple(frequencies.tolist()), self.gain * gain)

    def in_two_paces(self, short: ArrayLike, long: ArrayLike, short_context: int) -> "Rotary":
        return replace(self.slowed(short), long_frequencies=self.slowed(long).frequencies, short_context=short_context)


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def yarn_context(stated: int, original: int, factor: float) -> int:
    return min(max(stated, int(factor * original)), MAX_CONTEXT)


def yarn_factors(settings: Metadata, theta: float, width: int, factor: float, context: int) -> ArrayLike:
    """Pairs that turn often in the original context keep their pace, and those that hardly turn slow by `factor`."""
    turns = settings.positive("beta_fast", 32), settings.positive("beta_slow", 1)
    if theta <= 1:
        raise ModelError("YaRN needs a rotary base above 1")
    fast, slow = (width / 2 * math.log(context / (2 * math.pi * count), theta) for count in turns)
    if settings.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, width - 1)
    slowed = np.clip((np.arange(width // 2) - fast) / (slow - fast or 0.001), 0, 1)
    return np.asarray(1 / (1 - slowed + slowed / factor))
