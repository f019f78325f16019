"""The tuned path's cache: one tensor of pages for all sequences, which stays in place from pass to pass."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from forerun.backends.pytorch.cache import TreeCache
from forerun.backends.pytorch.device import give_back, sent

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

    @property
    def pages(self) -> int:
        return self.tensor.shape[2] // PAGE

    def grow_to(self, pages: int) -> None:
        """If the device cannot hold the old tensor beside the new one, the old one waits in the host's memory."""
        old, device, (layers, _, slots, *head) = self.pages, self.tensor.device, self.tensor.shape
        new = partial(torch.empty, layers, 2, pages * PAGE, *head, dtype=self.tensor.dtype, device=device)
        grown = None
        with suppress(torch.OutOfMemoryError):
            grown = new()
        if grown is None:
            self.tensor = self.tensor.to("cpu", copy=True)
            give_back(device)
            try:
                grown = new()
            except torch.OutOfMemoryError:
                self.tensor = self.tensor.to(device)
                raise
        grown[:, :, :slots] = self.tensor
        self.tensor = grown
        self.free[:0] = range(pages - 1, old - 1, -1)

    def reserve(self, cache: PagedCache, nodes: int) -> None:
        """Makes room behind the cached tokens. If the pool must grow, `tensor` becomes another."""
        while len(cache.pages) * PAGE < cache.length + nodes:
            if not self.free:
                self.grow_to(self.pages + self.pages // 2)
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
            sources, targets = sent(self._moves, self.tensor.device).T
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
