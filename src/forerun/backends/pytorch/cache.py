"""One sequence's keys and values, in tensors of its own that grow with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SPARE_SLOTS = 64


class GrowingCache:
    def __init__(self) -> None:
        self.length = 0
        self.parents: Sequence[int] = ()  # of the tree that lies behind the cached tokens
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [head, slot, head_dim]

    def store(self, layer: int, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Puts a tree's keys and values behind the cached ones, and returns both together."""
        end = self.length + keys.shape[1]
        stored = self.layers.setdefault(layer, [keys[:, :0], values[:, :0]])
        for index, new in enumerate((keys, values)):
            if stored[index].shape[1] < end:
                grown = new.new_empty(len(new), end + end // 4 + _SPARE_SLOTS, new.shape[2])
                grown[:, : self.length] = stored[index][:, : self.length]
                stored[index] = grown
            stored[index][:, self.length : end] = new
        return [both[:, :end] for both in stored]

    def commit(self, path: Sequence[int]) -> None:
        if list(path) != list(range(len(path))):
            slots = self.length + torch.tensor(path)
            for stored in (both for pair in self.layers.values() for both in pair):
                slots = slots.to(stored.device)
                stored[:, self.length : self.length + len(path)] = stored.index_select(1, slots)
        self.length += len(path)
        self.parents = ()

    def fork(self, length: int) -> "GrowingCache":
        forked = GrowingCache()
        forked.length = length
        forked.layers = {layer: [both[:, :length].clone() for both in pair] for layer, pair in self.layers.items()}
        return forked
