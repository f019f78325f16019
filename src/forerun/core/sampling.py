"""Choosing a token. The choice depends on the logits, the history, the seed and the position alone."""

import math
import secrets
import sys
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.config import SamplingParams
from forerun.core.tree import Tree
from forerun.errors import ModelError, check_integer

Floats = NDArray[np.float32]
Draws = NDArray[np.int32]  # random bits for each token
Mask = NDArray[np.bool_]

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow
_MOST_NOISE = 17  # the largest draw gives 16.64


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log-probabilities at one position, before penalties, bias and temperature."""

    logprob: float  # of the chosen token
    top: dict[int, float]  # of the likeliest tokens, best first


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    values = shifted - math.log(np.exp(shifted).sum(dtype=np.float64))
    count = min(count, len(values))
    best = np.argpartition(-values, count - 1)[:count].tolist() if count else []
    best.sort(key=lambda other: (-values[other], other))
    return Logprobs(float(values[token]), {other: float(values[other]) for other in best})


def random_draws(seed: int, position: int, vocab_size: int) -> Draws:
    # NumPy keeps a bit generator's raw stream stable across its versions, unlike its distributions.
    return np.random.PCG64([position, seed]).random_raw((vocab_size + 1) // 2).view(np.int32)[:vocab_size]


def gumbel_noise(draws: Draws) -> Floats:
    """The drafter has its twin in csrc/draft/evidence.cpp."""
    noise: Floats = (draws & 0xFFFFFF | 1).astype(np.float32)  # odd, so strictly between 0 and 2^24
    noise *= 2.0**-24
    for _ in range(2):
        np.negative(np.log(noise, out=noise), out=noise)
    return noise


class Constraint(Protocol):
    """What one answer may say next. That depends on its tokens so far, and on nothing that was drafted."""

    def ready(self) -> bool:
        """Whether `allowed` would answer at once. It may wait a moment for that."""

    def allowed(self) -> Mask | None:
        """None if all tokens are."""

    def accept(self, token: int) -> None: ...

    def steer(self, tree: Tree, nodes: int) -> Tree:
        """The tree less the draft tokens that are forbidden, and with those that are forced."""


class Suppressed(NamedTuple):
    """The tokens that a model's maker has ruled out."""

    always: NDArray[np.intp] = np.empty(0, np.intp)
    at_first: NDArray[np.intp] = np.empty(0, np.intp)  # those too, and all that may not begin an answer


_NONE_SUPPRESSED = Suppressed()


class Sampler:
    """Picks one answer's tokens, in order."""

    def __init__(
        self,
        options: SamplingParams,
        prompt: Sequence[int],
        vocab_size: int,
        constraint: Constraint | None = None,
        *,
        seed_offset: int = 0,
        on_device: bool = False,
        suppressed: Suppressed = _NONE_SUPPRESSED,
    ) -> None:
        """`on_device` says that the back end makes the picks that need no history, with noise of its own."""
        bias = options.logit_bias or {}
        check_integer("a logit_bias token", max(bias, default=0), 0, vocab_size - 1)
        self.options = options
        self.constraint = constraint
        self.greedy = options.temperature < GREEDY_BELOW
        self.prompt_length = len(prompt)
        self._vocab_size = vocab_size
        self.seed = secrets.randbits(64) if options.seed is None else (int(options.seed) + seed_offset) % 2**64
        self._position = 0
        self._draws: list[Draws] = []  # for this position and the next ones
        self._biased = np.array(list(bias), np.intp)
        self._biases = np.array(list(bias.values()), np.float32)
        self._suppressed = suppressed
        self._seen: set[int] | deque[int] | None = None
        if options.repetition_penalty != 1:
            window = options.repetition_window
            self._seen = set(prompt) if window is None else deque(prompt, min(window, sys.maxsize))
        self._counts = Counter[int]() if options.presence_penalty or options.frequency_penalty else None
        # Whether a pick needs nothing but a row and its position, so that a device can make all of a tree's at once.
        needs = bias or None, constraint, self._seen, self._counts, options.logprobs
        self.stateless = all(need is None for need in needs) and not suppressed.at_first.size
        # Whether `draws_ahead` are those that will be used.
        self.noise_is_known = not self.greedy and not (on_device and self.stateless)

    def draws_ahead(self, positions: int) -> list[Draws]:
        """What the next picks will make their noise from, so that a drafter can draft the sample."""
        while len(self._draws) < positions:
            self._draws.append(random_draws(self.seed, self._position + len(self._draws), self._vocab_size))
        return self._draws[:positions]

    def release(self, *, finished: bool) -> None:
        """Frees what is large."""
        self._draws = []
        self.constraint = None if finished else self.constraint

    def pick(self, logits: Floats | int) -> int:
        if isinstance(logits, int):
            self._position += 1
            return logits
        scores = self._adjusted(logits)
        if self.constraint and (allowed := self.constraint.allowed()) is not None:
            scores = np.where(allowed, scores, np.float32(-np.inf))
        token = int(scores.argmax())
        if not math.isfinite(scores[token]):
            raise ModelError("the model's logits are not finite: its weights are damaged or overflow")
        if not self.greedy:
            token = self._sample((scores - scores[token]) / np.float32(self.options.temperature), token)
            del self._draws[0]
        self._position += 1
        if self.constraint:
            self.constraint.accept(token)
        if isinstance(self._seen, set):
            self._seen.add(token)
        elif self._seen is not None:
            self._seen.append(token)
        if self._counts is not None:
            self._counts[token] += 1
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        suppressed = self._suppressed.always if self._position else self._suppressed.at_first
        if not (self._biased.size or self._seen or self._counts or suppressed.size):
            return logits
        options, scores = self.options, logits.copy()
        scores[self._biased] += self._biases
        if self._seen:
            seen = np.fromiter(self._seen, np.intp)
            values = scores[seen]
            scores[seen] = np.where(
                values > 0, values / options.repetition_penalty, values * options.repetition_penalty
            )
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            scores[np.fromiter(self._counts, np.intp)] -= options.presence_penalty + options.frequency_penalty * counts
        scores[suppressed] = -np.inf
        return scores

    def _sample(self, scores: Floats, best: int) -> int:
        """Gumbel-max over the tokens that survive top-k, top-p and min-p. The best one's score is 0."""
        options, draws = self.options, self.draws_ahead(1)[0]
        # The best token always survives, and few others are near enough for any noise to lift them past it.
        tokens = np.flatnonzero(scores >= gumbel_noise(draws[best : best + 1])[0] - _MOST_NOISE)
        near = scores[tokens]
        keys = near + gumbel_noise(draws[tokens])
        least = -np.inf
        if 0 < (k := options.top_k) < len(scores) and (k <= len(near) or options.top_p < 1):
            least = np.partition(near if k <= len(near) else scores, -k)[-k]
            keys[near < least] = -np.inf
        if options.min_p:
            keys[near < math.log(options.min_p)] = -np.inf
        winner = keys.argmax()
        if options.top_p < 1 and near[winner] < 0:
            # No sort is needed: a winner outside the nucleus rules out itself and all below it.
            weights = np.exp(near)
            nucleus = options.top_p * np.exp(scores[scores >= least] if k else scores).sum(dtype=np.float64)
            while weights[near > near[winner]].sum(dtype=np.float64) >= nucleus:
                keys[near <= near[winner]] = -np.inf
                winner = keys.argmax()
        return int(tokens[winner])
