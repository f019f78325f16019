"""The caches of requests that have ended, kept for later prompts that start the same way."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

LEAST_TOKENS = 8  # fewer are computed as fast as they are copied
PAGE_TOKENS = 64  # a cache takes whole pages
_MOST_PREFIXES = 256  # each new request is compared with all


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    one, other = np.asarray(first), np.asarray(second)
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


@dataclass(eq=False, slots=True)
class Prefix:
    owner: Hashable
    tokens: NDArray[np.int32]
    cache: Any
    snapshot: Any  # what the drafter wants back

    @classmethod
    def of(cls, owner: Hashable, tokens: Sequence[int], cache: Any, snapshot: Any) -> "Prefix":
        return cls(owner, np.array(tokens, np.int32), cache, snapshot)


class PrefixCache:
    """Holds `capacity` tokens, or the latest prefix if that is longer. One owner never sees another's."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tokens = 0
        self._prefixes: list[Prefix] = []  # the least recently used first

    def find(self, owner: Hashable, prompt: Sequence[int], others: Sequence[Prefix]) -> tuple[Prefix | None, int]:
        """The best of the kept prefixes and `others`, and how much of it to reuse.

        That is one token less than they share: heads pair each position with the next token, and a prompt's
        last position must be computed for its logits.
        """
        tokens = np.array(prompt, np.int32)
        owned = [prefix for prefix in (*others, *reversed(self._prefixes)) if prefix.owner == owner]
        matches = [(prefix, shared_length(prefix.tokens, tokens) - 1) for prefix in owned]
        best, length = max(matches, key=lambda match: match[1], default=(None, 0))
        if best and length >= LEAST_TOKENS and best in self._prefixes:
            self._prefixes.remove(best)
            self._prefixes.append(best)
        return best, length

    def keep(self, new: Prefix) -> None:
        if len(new.tokens) <= LEAST_TOKENS:
            return
        for old in list(self._prefixes):
            if old.owner == new.owner and shared_length(old.tokens, new.tokens) == len(old.tokens):
                self._drop(old)
        self.trim(self.capacity - len(new.tokens) - PAGE_TOKENS)
        self._prefixes.append(new)
        self.tokens += len(new.tokens) + PAGE_TOKENS

    def trim(self, tokens: float) -> None:
        while self._prefixes and (self.tokens > tokens or len(self._prefixes) > _MOST_PREFIXES):
            self._drop(self._prefixes[0])

    def _drop(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        self.tokens -= len(prefix.tokens) + PAGE_TOKENS
