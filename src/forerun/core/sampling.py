"""Choosing a token. The choice depends on the logits, the history, the seed and the position alone."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.config import SamplingParams
from forerun.core.tree import Tree
from forerun.errors import ModelError, check_integer

Floats = NDArray[np.float32]

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature could overflow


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


def gumbel_noise(seed: int, position: int, vocab_size: int) -> Floats:
    # NumPy keeps a bit generator's raw stream stable across its versions, unlike its distributions.
    bits = np.random.PCG64([position, seed]).random_raw((vocab_size + 1) // 2).view(np.int32)[:vocab_size]
    noise: Floats = (bits & 0xFFFFFF | 1).astype(np.float32)  # odd, so strictly between 0 and 2^24
    noise *= 2.0**-24
    for _ in range(2):
        np.negative(np.log(noise, out=noise), out=noise)
    return noise


class Constraint(Protocol):
    """What one answer may say next. That depends on its tokens so far, and on nothing that was drafted."""

    def ready(self) -> bool:
        """Whether `allowed` would answer at once. It may wait a moment for that."""

    def allowed(self) -> NDArray[np.bool_]: ...

    def accept(self, token: int) -> None: ...

    def steer(self, tree: Tree, nodes: int) -> Tree:
        """The tree less the draft tokens that are forbidden, and with those that are forced."""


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
        self._noise: list[Floats] = []  # for this position and the next ones
        self._biased = np.array(list(bias), np.intp)
        self._biases = np.array(list(bias.values()), np.float32)
        self._seen = set(prompt) if options.repetition_penalty != 1 else None
        self._counts = Counter[int]() if options.presence_penalty or options.frequency_penalty else None
        # Whether a pick needs nothing but a row and its position, so that a device can make all of a tree's at once.
        needs = bias or None, constraint, self._seen, self._counts, options.logprobs
        self.stateless = all(need is None for need in needs)
        # Whether `noise_ahead` is the noise that will be used.
        self.noise_is_known = not self.greedy and not (on_device and self.stateless)

    def noise_ahead(self, positions: int) -> list[Floats]:
        """The noise that the next picks will add to their scores, so that a drafter can draft the sample."""
        while len(self._noise) < positions:
            self._noise.append(gumbel_noise(self.seed, self._position + len(self._noise), self._vocab_size))
        return self._noise[:positions]

    def release(self, *, finished: bool) -> None:
        """Frees what is large."""
        self._noise = []
        self.constraint = None if finished else self.constraint

    def pick(self, logits: Floats | int) -> int:
        if isinstance(logits, int):
            self._position += 1
            return logits
        scores = self._adjusted(logits)
        if self.constraint:
            scores = np.where(self.constraint.allowed(), scores, np.float32(-np.inf))
        token = int(scores.argmax())
        if not math.isfinite(scores[token]):
            raise ModelError("the model's logits are not finite: its weights are damaged or overflow")
        if not self.greedy:
            token = self._sample((scores - scores[token]) / np.float32(self.options.temperature))
            del self._noise[0]
        self._position += 1
        if self.constraint:
            self.constraint.accept(token)
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        if not (self._biased.size or self._seen or self._counts):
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
        return scores

    def _sample(self, scores: Floats) -> int:
        """Gumbel-max over the tokens that survive top-k, top-p and min-p. The best score is 0."""
        options = self.options
        if 0 < options.top_k < len(scores):
            scores[scores < np.partition(scores, -options.top_k)[-options.top_k]] = -np.inf
        keys = scores + self.noise_ahead(1)[0]
        if options.min_p:
            keys[scores < math.log(options.min_p)] = -np.inf
        token = int(keys.argmax())
        if options.top_p < 1:
            # No sort is needed: a winner outside the nucleus rules out itself and all below it.
            weights = np.exp(scores)
            nucleus = options.top_p * weights.sum(dtype=np.float64)
            while weights[scores > scores[token]].sum(dtype=np.float64) >= nucleus:
                keys[scores <= scores[token]] = -np.inf
                token = int(keys.argmax())
        return token
