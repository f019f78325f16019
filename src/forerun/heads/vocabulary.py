"""The tokens that a head ranks. Ranking them all would take most of its time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

COMMON_TOKENS = 32_768  # for a head that lists none. Tokenizers number their tokens about by frequency


class Shortlist:
    """A head's own vocabulary, and then a ring of the other tokens that one tenant's texts have lately held.

    Those cover names, and other languages. They come in units of neighbouring tokens.
    """

    def __init__(self, vocabulary: NDArray[np.int32], vocab_size: int, room: int, unit: int = 1) -> None:
        """`room` is the length of the ring, in units."""
        self.units, self.count = np.zeros(room, np.int32), 0  # the first `count` are in use
        self._unit, self._next = unit, 0
        self._is_listed = np.zeros(-(-vocab_size // unit), bool)
        self._is_listed[vocabulary // unit] = True

    def include(self, tokens: Sequence[int]) -> None:
        units, room = np.asarray(tokens, np.intp) // self._unit, len(self.units)
        if not room or self._is_listed[units].all():
            return
        new = list(dict.fromkeys(units[~self._is_listed[units]].tolist()))[-room:]
        places = (self._next + np.arange(len(new))) % room
        self._is_listed[self.units[places[places < self.count]]] = False
        self.units[places], self._is_listed[new] = new, True
        self._next, self.count = (self._next + len(new)) % room, min(self.count + len(new), room)
        self._changed(places)

    def _changed(self, places: NDArray[np.intp]) -> None:
        """For a back end that keeps something for each place of the ring."""


def rows_by_shortlist(shortlists: Sequence[Shortlist]) -> dict[Shortlist, list[int]]:
    rows = defaultdict(list)
    for row, shortlist in enumerate(shortlists):
        rows[shortlist].append(row)
    return rows
