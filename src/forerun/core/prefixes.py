"""The caches of requests that have ended, kept for later prompts that start the same way."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_LEAST_TOKENS = 8  # fewer are computed as fast as they are copied
_OVERHEAD_TOKENS = 64  # a cache takes whole pages


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    one, other = np.asarray(first), np.asarray(second)
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


@dataclass(eq=False, slots=True)
class Prefix:
    owner: Hashable
    tokens: NDArray[np.int32]
    cache: Any
    memento: Any  # what the drafter wants back


class PrefixCache:
    """Holds at most `capacity` tokens, and drops the least recently used. One owner never sees another's."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._prefixes: list[Prefix] = []

    @property
    def tokens(self) -> int:
        return sum(len(prefix.tokens) + _OVERHEAD_TOKENS for prefix in self._prefixes)

    def find(self, owner: Hashable, prompt: Sequence[int]) -> tuple[Prefix, int] | None:
        """The best prefix, and how much of it to reuse.

        That is one token less than they share: heads pair each position with the next token, and a prompt's
        last position must be computed for its logits.
        """
        tokens = np.array(prompt, np.int32)
        matches = [(prefix, shared_length(prefix.tokens, tokens) - 1) for prefix in self._owned(owner)]
        best = max(reversed(matches), key=lambda match: match[1], default=None)
        if best is None or best[1] < _LEAST_TOKENS:
            return None
        self._prefixes.remove(best[0])
        self._prefixes.append(best[0])
        return best

    def keep(self, owner: Hashable, tokens: Sequence[int], cache: Any, memento: Any) -> None:
        if not _LEAST_TOKENS < len(tokens) <= self.capacity - _OVERHEAD_TOKENS:
            return
        new = Prefix(owner, np.array(tokens, np.int32), cache, memento)
        for old in self._owned(owner):
            if shared_length(old.tokens, new.tokens) == len(old.tokens):
                self._prefixes.remove(old)
        self._prefixes.append(new)
        while self.tokens > self.capacity:
            del self._prefixes[0]

    def _owned(self, owner: Hashable) -> list[Prefix]:
        return [prefix for prefix in self._prefixes if prefix.owner == owner]
