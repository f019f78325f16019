"""The tuned path's cache: one tensor of pages for all sequences, which stays in place from pass to pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.backends.pytorch.cache import TreeCache

PAGE = 64  # slots
_FIRST_PAGES = 32


class _Page:
    """Goes back to the free list with the last cache that holds it."""

    def __init__(self, free: list[int]) -> None:
        self.number, self._free = free.pop(), free

    def __del__(self) -> None:
        self._free.append(self.number)


class PagedCache(TreeCache):
    def __init__(self, length: int = 0, pages: Sequence[_Page] = ()) -> None:
        super().__init__(length)
        self.pages = list(pages)

    def slots(self, places: Sequence[int]) -> list[int]:
        return [self.pages[place // PAGE].number * PAGE + place % PAGE for place in places]


class PagePool:
    def __init__(self, layers: int, kv_heads: int, head_dim: int, like: Tensor) -> None:
        # Page 0 belongs to nobody: rows of padding store their keys there.
        self.tensor = like.new_zeros(layers, 2, _FIRST_PAGES * PAGE, kv_heads, head_dim)
        self.free = list(range(_FIRST_PAGES - 1, 0, -1))
        self._moves: list[tuple[int, int]] = []  # from a slot to a slot

    def reserve(self, cache: PagedCache, nodes: int) -> None:
        """Makes room behind the cached tokens. If the pool must grow, `tensor` becomes another."""
        while len(cache.pages) * PAGE < cache.length + nodes:
            if not self.free:
                old = self.tensor.shape[2]
                grown = self.tensor.new_empty(
                    *self.tensor.shape[:2], old + old // PAGE // 2 * PAGE, *self.tensor.shape[3:]
                )
                grown[:, :, :old] = self.tensor
                self.tensor = grown
                self.free += range(grown.shape[2] // PAGE - 1, old // PAGE - 1, -1)
            cache.pages.append(_Page(self.free))

    def commit(self, cache: PagedCache, path: Sequence[int]) -> None:
        for depth, node in enumerate(path):
            if node != depth:
                source, target = cache.slots([cache.length + node, cache.length + depth])
                self._moves.append((source, target))
        cache.advance(len(path))

    def settle(self) -> None:
        """Makes the moves that commits have asked for, for all sequences and layers in one copy."""
        if self._moves:
            sources, targets = torch.tensor(self._moves).to(self.tensor.device, non_blocking=True).T
            self.tensor.index_copy_(2, targets, self.tensor.index_select(2, sources))
            self._moves = []

    def fork(self, cache: PagedCache, length: int) -> PagedCache:
        """Full pages never change again, so the two share them."""
        self.settle()
        forked, rest = PagedCache(length, cache.pages[: length // PAGE]), range(length - length % PAGE, length)
        self.reserve(forked, 0)
        self._moves += zip(cache.slots(rest), forked.slots(rest), strict=True)
        self.settle()
        return forked
