"""One sequence's keys and values, in tensors of its own that grow with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SPARE_SLOTS = 64


class TreeCache:
    """Cached tokens, and behind them the nodes of the last tree."""

    def __init__(self, length: int = 0) -> None:
        self.length = length
        self.parents: Sequence[int] = ()

    def hold(self, parents: Sequence[int]) -> None:
        self.parents = parents

    def advance(self, tokens: int) -> None:
        self.length, self.parents = self.length + tokens, ()


class GrowingCache(TreeCache):
    def __init__(self, length: int = 0, layers: dict[int, list[Tensor]] | None = None) -> None:
        super().__init__(length)
        self.layers = layers or {}  # keys and values, each [head, slot, head_dim]

    def store(self, layer: int, keys: Tensor, values: Tensor, computed: int = 0) -> list[Tensor]:
        """Puts a tree's keys and values behind the cached ones and its `computed` nodes, and returns all together."""
        start = self.length + computed
        end = start + keys.shape[1]
        stored = self.layers.setdefault(layer, [keys[:, :0], values[:, :0]])
        for index, new in enumerate((keys, values)):
            if stored[index].shape[1] < end:
                grown = new.new_empty(len(new), end + end // 4 + _SPARE_SLOTS, new.shape[2])
                grown[:, :start] = stored[index][:, :start]
                stored[index] = grown
            stored[index][:, start:end] = new
        return [both[:, :end] for both in stored]

    def commit(self, path: Sequence[int]) -> None:
        if list(path) != list(range(len(path))):
            slots = self.length + torch.tensor(path)
            for stored in (both for pair in self.layers.values() for both in pair):
                slots = slots.to(stored.device)
                stored[:, self.length : self.length + len(path)] = stored.index_select(1, slots)
        self.advance(len(path))

    def fork(self, length: int) -> "GrowingCache":
        layers = {layer: [both[:, :length].clone() for both in pair] for layer, pair in self.layers.items()}
        return GrowingCache(length, layers)
