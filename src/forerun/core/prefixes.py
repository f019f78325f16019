"""Prefix caching: the KV caches of requests that have ended, kept for later prompts that start the same way."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from forerun.core.protocols import Backend
from forerun.core.request import Request

LEAST_TOKENS = 8  # fewer are computed as fast as they are copied
PAGE_TOKENS = 64  # a cache takes whole pages


def pages_for(tokens: int) -> int:
    return tokens // PAGE_TOKENS + 1


def needs_long(backend: Backend[Any], request: Request) -> bool:
    return 0 < backend.short_context < len(request.tokens)


def other_pages(backend: Backend[Any], length: int) -> int:
    """What a cache's recurrent state and sliding windows count for, where memory is counted in pages."""
    return -(-backend.other_bytes(length) // (backend.token_bytes * PAGE_TOKENS))


def shared_length(first: ArrayLike, second: ArrayLike) -> int:
    one, other = np.asarray(first), np.asarray(second)
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


@dataclass(frozen=True, eq=False, slots=True)
class Prefix:
    tenant: Hashable
    tokens: NDArray[np.int32]  # those in the cache; with a recurrent state, the next one too
    cache: Any
    pages: list[int]
    snapshot: Any  # of the drafter's state
    earliest: int = 0  # the fewest of its tokens that can be reused
    prompt: NDArray[np.int32] | None = None  # that it was made for, if that is not just its tokens
    is_long: bool = False  # its cache is from `open_long`, and serves only texts that need such a one

    @property
    def made_for(self) -> NDArray[np.int32]:
        return self.tokens if self.prompt is None else self.prompt


def reusable(prefix: Prefix, tokens: NDArray[np.int32], whole_pages: bool) -> int:
    """How many of a prompt's tokens it would save, if it could be cut anywhere. PrefixCache explains the rest."""
    length = shared_length(prefix.tokens, tokens) - 1
    if whole_pages and shared_length(prefix.made_for, tokens) < len(prefix.made_for):
        return max(length, 0) // PAGE_TOKENS * PAGE_TOKENS
    return length


def replaces(new: Prefix, old: Prefix) -> bool:
    if (old.tenant, old.is_long) != (new.tenant, new.is_long) or new.earliest > old.earliest:
        return False
    return shared_length(old.tokens, new.tokens) == len(old.tokens)


class PrefixStore(Protocol):
    """Keeps prefixes beyond this process. Neither method may take long."""

    def write(self, request: Request, prefix: Prefix) -> None:
        """Its cache will not change any more."""

    def read(self, request: Request, tokens: Sequence[int], known: int) -> Future[Prefix | None] | None:
        """Looks for one that saves more than the `known` first tokens. All of that one is to be reused."""


class PrefixCache:
    """Holds `capacity` tokens, or the latest prefix if that is longer. One tenant never sees another's.

    Of a model that `forgets`, it holds the latest two: an answer, and its prompt.

    A caller sees how much was reused, and so could guess another's prompt token by token. With `whole_pages`, a match
    therefore counts only in pages, unless the caller has all of the earlier prompt.
    """

    def __init__(
        self, capacity: float, forgets: bool = False, whole_pages: bool = False, most: int = Backend.max_kept
    ) -> None:
        self.capacity, self._forgets, self._whole_pages, self._most = capacity, forgets, whole_pages, most
        self._prefixes: list[Prefix] = []  # the least recently used first

    def parting(self, tenant: Hashable, prompt: Sequence[int]) -> int:
        """How much `find` would reuse if every prefix could be cut."""
        tokens = np.array(prompt, np.int32)
        return max(
            (reusable(old, tokens, self._whole_pages) for old in self._prefixes if old.tenant == tenant), default=0
        )

    def find(
        self, tenant: Hashable, prompt: Sequence[int], others: Sequence[Prefix], is_long: bool = False
    ) -> tuple[Prefix | None, int]:
        """The best of the kept prefixes and `others`, and how much of it to reuse.

        That is one token less than they share: heads pair each position with the next token, and a prompt's
        last position must be computed for its logits.
        """
        tokens = np.array(prompt, np.int32)
        own = [prefix for prefix in (*others, *reversed(self._prefixes)) if prefix.tenant == tenant]
        matches = [(prefix, reusable(prefix, tokens, self._whole_pages)) for prefix in own if prefix.is_long == is_long]
        matches = [(prefix, length) for prefix, length in matches if length >= prefix.earliest]
        best, length = max(matches, key=lambda match: match[1], default=(None, 0))
        if length < LEAST_TOKENS:
            return None, 0
        if best in self._prefixes:
            self._prefixes.remove(best)
            self._prefixes.append(best)
        return best, length

    def pages_of(self, tenant: Hashable) -> set[int]:
        return {page for prefix in list(self._prefixes) if prefix.tenant == tenant for page in prefix.pages}

    def keep(self, new: Prefix) -> None:
        if len(new.tokens) > LEAST_TOKENS:
            self._prefixes = [old for old in self._prefixes[1 - self._most :] if not replaces(new, old)]
            self._prefixes.append(new)

    def trim(self, running_pages: set[int], free_tokens: float) -> int:
        """Drops the least recently used, and returns the tokens in pages that only the rest hold."""
        pages: set[int] = set()
        for kept, prefix in enumerate(reversed(self._prefixes)):
            more = set(prefix.pages) - running_pages - pages
            tokens = (len(pages) + len(more)) * PAGE_TOKENS
            if (kept > self._forgets and tokens > self.capacity) or (tokens > free_tokens and (kept or running_pages)):
                del self._prefixes[: len(self._prefixes) - kept]
                break
            pages |= more
        return len(pages) * PAGE_TOKENS
