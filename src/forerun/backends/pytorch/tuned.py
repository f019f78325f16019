"""The tuned path: the Llama family on a pool of pages, with a CUDA graph for each of a few sizes of pass."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.kernels import TILE_FIELDS
from forerun.backends.pytorch.llama import Layout, Llama
from forerun.backends.pytorch.pool import PAGE, PagedCache, PagePool
from forerun.core.protocols import MAX_ROWS, Feed

_GRAPH_ROWS = (1, 8, 16, 32, 64, 128, 192, 256, 320)  # a pass is padded to the next; larger ones are not captured
_SPARE_PAGES = 48  # for the trees and prompts of a pass, which the scheduler does not count
_ROW_FIELDS = 5
_SMALL_TILE, _LARGE_TILE = 16, 64
_FIRST_PAGE_LIST = 4096


def _walk(parents: Sequence[int]) -> tuple[list[int], list[int]]:
    """When a depth-first walk of the tree enters each node, and when it exits."""
    sizes = [1] * len(parents)
    for node in range(len(parents) - 1, 0, -1):
        sizes[parents[node]] += sizes[node]
    enters, free = [0], [1]  # free: when a node's next child is entered
    for node in range(1, len(parents)):
        enters.append(free[parents[node]])
        free[parents[node]] += sizes[node]
        free.append(enters[node] + 1)
    return enters, [enter + size for enter, size in zip(enters, sizes, strict=True)]


class TunedBackend(TorchBackend[PagedCache]):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._llama = llama = Llama(model)
        self.pool = PagePool(len(model.model.layers), llama.kv_heads, llama.head_dim, model.lm_head.weight.data)
        size = MAX_ROWS * (_ROW_FIELDS + 2 * TILE_FIELDS) + _FIRST_PAGE_LIST
        self._inputs = torch.zeros(size, dtype=torch.int32, device=self.device)
        self._graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, tuple[Tensor, Tensor]]] = {}
        self._captured_on = 0, 0, 0  # the pool and the inputs move when they grow

    @property
    def summary(self) -> str:
        return f"{super().summary}, tuned path"

    def reserve_cache(self, size: float) -> None:
        """All at once, so that no request fails halfway, and no graph is captured twice."""
        super().reserve_cache(size)
        if (pages := int(size / self.token_bytes) // PAGE + _SPARE_PAGES) > self.pool.pages:
            self.pool.grow_to(pages)

    def open(self) -> PagedCache:
        return PagedCache()

    def fork(self, cache: PagedCache, length: int) -> PagedCache:
        return self.pool.fork(cache, length)

    def keys_and_values(self, cache: PagedCache) -> list[tuple[Tensor, Tensor]]:
        self.pool.settle()
        gathered = self.pool.tensor[:, :, cache.slots(range(cache.length))].transpose(2, 3)
        return [(keys, values) for keys, values in gathered]

    def _keep(self, cache: PagedCache, path: list[int]) -> None:
        self.pool.commit(cache, path)

    def _run(self, feeds: Sequence[Feed[PagedCache]], taps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        self.pool.settle()
        rows = sum(len(feed.tokens) for feed in feeds)
        is_step = rows <= _GRAPH_ROWS[-1] and all(feed.n_logits == len(feed.tokens) for feed in feeds)
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            if is_step:
                states, logits = self._step(
                    self._lay_out(feeds, taps, next(size for size in _GRAPH_ROWS if size >= rows))
                )
            else:
                states, normed = self._llama(self._lay_out(feeds, taps, rows), self.pool.tensor)
                parts = zip(normed.split([len(feed.tokens) for feed in feeds]), feeds, strict=True)
                logits = self.model.lm_head(torch.cat([part[len(part) - feed.n_logits :] for part, feed in parts]))
        return logits[:rows], states[:rows]

    def _lay_out(self, feeds: Sequence[Feed[PagedCache]], taps: tuple[int, ...], rows: int) -> Layout:
        """Sends everything that the pass must know in one copy, to where a graph of its size will read it."""
        tile_rows = _LARGE_TILE if max(len(feed.tokens) for feed in feeds) > _SMALL_TILE else _SMALL_TILE
        fields: list[list[int]] = [[] for _ in range(_ROW_FIELDS)]
        tiles: list[int] = []
        page_lists: list[int] = []
        for feed in feeds:
            cache, first, nodes = feed.cache, len(fields[0]), len(feed.tokens)
            self.pool.reserve(cache, nodes)
            positions = [cache.length + depth for depth in feed.depths()]
            slots = cache.slots(range(cache.length, cache.length + nodes))
            for field, values in zip(fields, (feed.tokens, positions, slots, *_walk(feed.parents)), strict=True):
                field += values
            for start in range(0, nodes, tile_rows):
                count = min(tile_rows, nodes - start)
                tiles += first + start, count, first, start + count, cache.length, len(page_lists)
            page_lists += (page.number for page in cache.pages)

        # Fields start at multiples of 16 bytes, or Triton would compile a kernel for each alignment.
        stride, tile_count = rows + -rows % 4, max(2, next_power_of_2(len(tiles) // TILE_FIELDS))
        numbers = [number for field in fields for number in (*field, *[0] * (stride - len(field)))]
        numbers += [*tiles, *[0] * (tile_count * TILE_FIELDS - len(tiles)), *page_lists]
        if len(numbers) > len(self._inputs):
            self._inputs = self._inputs.new_zeros(2 * len(numbers))
        self._inputs[: len(numbers)].copy_(torch.tensor(numbers, dtype=torch.int32), self.device.type == "cuda")
        sizes = [_ROW_FIELDS * stride, tile_count * TILE_FIELDS]
        by_row, by_tile, pages = self._inputs.split([*sizes, len(self._inputs) - sum(sizes)])
        tokens, places, stored_at, enters, exits = by_row.view(_ROW_FIELDS, stride)[:, :rows]
        return Layout(tokens, places, stored_at, enters, exits, by_tile.view(-1, TILE_FIELDS), pages, tile_rows, taps)

    def _step(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """Every row's hidden state and logits, valid until the next pass."""

        def run() -> tuple[Tensor, Tensor]:
            states, normed = self._llama(layout, self.pool.tensor)
            return states, self.model.lm_head(normed).float()

        if self.device.type != "cuda":
            return run()
        if self._captured_on != (sizes := (self.pool.tensor.data_ptr(), self.pool.pages, len(self._inputs))):
            self._graphs, self._captured_on = {}, sizes
        shape = len(layout.tokens), len(layout.tiles), layout.tile_rows, *layout.taps
        if shape not in self._graphs:
            run()  # compiles the kernels, which cannot be done during a capture; a pass may be run twice
            graph = torch.cuda.CUDAGraph()
            memory = next((other.pool() for other, _ in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool=memory, capture_error_mode="thread_local"):
                outputs = run()
            self._graphs[shape] = graph, outputs
        graph, outputs = self._graphs[shape]
        graph.replay()
        return outputs
