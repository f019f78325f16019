"""The tokens that a drafter ranks. Ranking them all would take much of its time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from forerun.core.request import Request

COMMON_TOKENS = 32_768  # for a head that lists none. Tokenizers number their tokens about by frequency
RECENT_TOKENS = 8192  # in the ring beside those first tokens
_TENANTS = 16  # that came last, and keep their shortlists


class Shortlist:
    """A drafter's own vocabulary, and then a ring of the other tokens that one tenant's texts have lately held.

    Those cover names, and other languages.
    """

    def __init__(self, vocabulary: NDArray[np.int32], vocab_size: int, room: int) -> None:
        self.room, self._ring, self._added = room, np.zeros(room, np.int32), 0
        self._is_listed = np.zeros(vocab_size, bool)
        self._is_listed[vocabulary] = True

    @property
    def recent(self) -> NDArray[np.int32]:
        """A token keeps its place for as long as it stays."""
        return self._ring[: self._added]

    def include(self, tokens: Sequence[int]) -> None:
        given = np.minimum(np.asarray(tokens, np.intp), len(self._is_listed) - 1)  # the model may have more padding
        if not self.room or self._is_listed[given].all():
            return
        new = list(dict.fromkeys(given[~self._is_listed[given]].tolist()))[-self.room :]
        places = (self._added + np.arange(len(new))) % self.room
        self._is_listed[self._ring[places[places < self._added]]] = False
        self._ring[places], self._is_listed[new] = new, True
        self._added += len(new)


class Shortlists:
    """A shortlist holds tokens of users' texts, so each tenant has its own."""

    def __init__(self, new: Callable[[], Shortlist]) -> None:
        self._of_tenant = lru_cache(_TENANTS)(lambda tenant: new())
        self._listed = WeakKeyDictionary[Request, tuple[Shortlist, int]]()  # with how many tokens it has been given

    def update(self, request: Request) -> None:
        shortlist, given = self._listed.get(request) or (self._of_tenant(request.tenant), 0)
        shortlist.include(request.tokens[given:])
        self._listed[request] = shortlist, len(request.tokens)

    def of(self, request: Request) -> Shortlist:
        """Once it has been updated."""
        return self._listed[request][0]


def rows_by_shortlist(shortlists: Sequence[Shortlist]) -> dict[Shortlist, list[int]]:
    rows = defaultdict(list)
    for row, shortlist in enumerate(shortlists):
        rows[shortlist].append(row)
    return rows
