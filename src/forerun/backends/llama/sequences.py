"""Our caches as the library's sequences, of which a context has only so many.

A tree takes one sequence, a *lane*, for each of its leaves, and tags each node with the lanes below it. Lanes share the
cache's cells. Making one walks the whole text, so a cache keeps its lanes, and they only catch up from step to step.
"""

import ctypes
import weakref
from collections import deque
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.backends.checks import check_path
from forerun.backends.llama.context import Context, Row
from forerun.backends.llama.survey import PASS_ROWS
from forerun.core.protocols import Feed
from forerun.errors import ModelError

_BYTES = ctypes.POINTER(ctypes.c_uint8)


class LlamaCache:
    """If it has lost its place in the library, it is restored from `saved`, or else computed again."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.lanes: dict[int, int] = {}  # each one's id, and how many of the tokens it holds
        self.saved: NDArray[np.uint8] | None = None
        self.tree: Feed[LlamaCache] | None = None  # of the last pass, without its cache
        self.paths: dict[int, list[int]] = {}  # the tree's nodes that each lane holds
        self.last_used = 0

    @property
    def length(self) -> int:
        return len(self.tokens)


def _leaf_paths(parents: Sequence[int]) -> list[list[int]]:
    paths = []
    for leaf in sorted(set(range(len(parents))).difference(parents)):
        path = [leaf]
        while path[-1]:
            path.append(parents[path[-1]])
        paths.append(path[::-1])
    return paths


class Sequences:
    def __init__(self, context: Context, count: int, *, copies: bool, pins: bool) -> None:
        """With `copies`, sequences share nothing: a recurrent state or a sliding window belongs to one.

        With `pins`, a cache has two lanes at least. The library overwrites a cell that has left its window unless two
        sequences hold it, and a later fork may need that cell.
        """
        self._context, self._library, self._copies, self._least_lanes = context, context.library, copies, 1 + pins
        self._free = list(reversed(range(count)))
        self._caches = weakref.WeakSet[LlamaCache]()
        self._abandoned = deque[dict[int, int]]()  # the lanes of caches that have been freed, on any thread
        self._clock = 0

    def open(self, tokens: Sequence[int] = ()) -> LlamaCache:
        self._caches.add(cache := LlamaCache(list(tokens)))
        weakref.finalize(cache, self._abandoned.append, cache.lanes).atexit = False
        return cache

    def fork(self, source: LlamaCache, length: int) -> LlamaCache:
        self.commit(source, [])
        fork = self.open(source.tokens[:length])
        if self._copies and length == source.length:
            fork.saved = self._save(source) if source.lanes else source.saved
        elif not self._copies and source.lanes and length:
            self._reclaim()
            lanes = [self._take([source, fork]) for _ in range(self._least_lanes)]
            for lane in lanes:
                self._copy(self._fullest(source), lane, 0, length)
            fork.lanes.update(dict.fromkeys(lanes, length))
        source.last_used = fork.last_used = self._clock
        return fork

    def lay_out(self, feeds: Sequence[Feed[LlamaCache]]) -> list[list[Row]]:
        """Gives each tree its lanes, and returns its rows."""
        self._clock += 1
        self._reclaim()
        caches, paths = [feed.cache for feed in feeds], [_leaf_paths(feed.parents) for feed in feeds]
        if self._copies and max(map(len, paths)) > 1:
            raise ValueError("this model's cache takes chains, and no tree that branches")
        for cache in caches:
            self.commit(cache, [])
            cache.last_used = self._clock
        for cache in caches:
            if not cache.lanes:
                self._restore(cache, caches)
        return [self._rows(feed, own, caches) for feed, own in zip(feeds, paths, strict=True)]

    def decode(self, rows: Sequence[Row], in_use: Collection[LlamaCache]) -> None:
        while not self._context.decode(rows):
            self._evict(in_use)

    def commit(self, cache: LlamaCache, path: Sequence[int]) -> None:
        """An empty path only drops the tree."""
        check_path(cache.tree.parents if cache.tree else (), path)
        if not cache.tree:
            return
        start, accepted, is_whole = cache.length, set(path), True
        cache.tokens += map(cache.tree.tokens.__getitem__, path)
        for lane, nodes in cache.paths.items():
            cache.lanes[lane] = end = start + len(accepted.intersection(nodes))
            if end < start + len(nodes):
                is_whole &= self._library.llama_memory_seq_rm(self._context.memory, lane, end, -1)
        cache.tree, cache.paths = None, {}
        if not is_whole:  # a recurrent state, which has no snapshot so far back
            self.lose(cache)
        elif self._least_lanes > 1 and cache.lanes:
            self._catch_up(cache, self._best_lanes(cache, self._least_lanes))

    def lose(self, cache: LlamaCache) -> None:
        """Its tree can still be committed."""
        cache.paths = {}
        while cache.lanes:
            self._release(cache.lanes.popitem()[0])

    def _rows(self, feed: Feed[LlamaCache], paths: list[list[int]], in_use: list[LlamaCache]) -> list[Row]:
        cache, paths = feed.cache, paths * self._least_lanes if len(paths) == 1 else paths
        while len(cache.lanes) < len(paths):
            cache.lanes[self._take(in_use, cache)] = 0
        self._catch_up(cache, lanes := self._best_lanes(cache, len(paths)))
        cache.tree, cache.paths = feed._replace(cache=None, sampler=None), dict(zip(lanes, paths, strict=True))  # type: ignore[arg-type]
        below: list[list[int]] = [[] for _ in feed.tokens]
        for lane, path in cache.paths.items():
            for node in path:
                below[node].append(lane)
        start, first_output = cache.length, len(feed.tokens) - feed.n_logits
        return [
            Row(token, start + depth, below[node], node >= first_output)
            for node, (token, depth) in enumerate(zip(feed.tokens, feed.depths(), strict=True))
        ]

    def _best_lanes(self, cache: LlamaCache, count: int) -> list[int]:
        return sorted(cache.lanes, key=cache.lanes.__getitem__, reverse=True)[:count]

    def _fullest(self, cache: LlamaCache) -> int:
        return max(cache.lanes, key=cache.lanes.__getitem__)

    def _catch_up(self, cache: LlamaCache, lanes: list[int]) -> None:
        """The first of them holds every token."""
        for lane in lanes[1:]:
            if cache.lanes[lane] < cache.length:
                self._copy(lanes[0], lane, cache.lanes[lane], cache.length)
                cache.lanes[lane] = cache.length

    def _copy(self, source: int, target: int, start: int, end: int) -> None:
        self._library.llama_memory_seq_cp(self._context.memory, source, target, start, end)

    def _release(self, lane: int) -> None:
        self._library.llama_memory_seq_rm(self._context.memory, lane, -1, -1)
        self._free.append(lane)

    def _reclaim(self) -> None:
        while self._abandoned:
            for lane in self._abandoned.popleft():
                self._release(lane)

    def _take(self, in_use: Collection[LlamaCache], taker: LlamaCache | None = None) -> int:
        """A free sequence, or else another cache's idle lane, or else the place of a cache that is not in use."""
        while not self._free:
            spare = [one for one in self._caches if len(one.lanes) > max(len(one.paths), self._least_lanes)]
            if donors := [one for one in spare if one is not taker]:
                donor = min(donors, key=lambda one: (one.last_used, -len(one.lanes)))
                lane = next(lane for lane in self._best_lanes(donor, len(donor.lanes))[::-1] if lane not in donor.paths)
                del donor.lanes[lane]
                self._release(lane)
            else:
                self._evict(in_use)
        return self._free.pop()

    def _evict(self, in_use: Collection[LlamaCache]) -> None:
        if self._abandoned:
            return self._reclaim()
        if not (others := [cache for cache in self._caches if cache.lanes and cache not in in_use]):
            raise MemoryError("the cache of llama.cpp's library is full")
        oldest = min(others, key=lambda cache: cache.last_used)
        if self._copies and not oldest.tree:  # shared cells would be saved once for each cache that holds them
            oldest.saved = self._save(oldest)
        return self.lose(oldest)

    def _save(self, cache: LlamaCache) -> NDArray[np.uint8] | None:
        if not cache.length:
            return None
        library, handle, lane = self._library, self._context.handle, self._fullest(cache)
        saved = np.empty(library.llama_state_seq_get_size(handle, lane), np.uint8)
        if not library.llama_state_seq_get_data(handle, saved.ctypes.data_as(_BYTES), len(saved), lane):
            raise ModelError("llama.cpp's library cannot copy this model's cache")
        return saved

    def _restore(self, cache: LlamaCache, in_use: list[LlamaCache]) -> None:
        library, handle, saved = self._library, self._context.handle, cache.saved
        try:
            for _ in range(self._least_lanes):
                cache.lanes[self._take(in_use, cache)] = cache.length
            lanes = list(cache.lanes)
            if saved is not None:
                while not library.llama_state_seq_set_data(handle, saved.ctypes.data_as(_BYTES), len(saved), lanes[0]):
                    self._evict(in_use)
            for start in range(0, cache.length if saved is None else 0, PASS_ROWS):
                tokens = enumerate(cache.tokens[start : start + PASS_ROWS], start)
                self.decode([Row(token, position, lanes, False) for position, token in tokens], in_use)
        except BaseException:
            self.lose(cache)
            raise
        cache.saved = None
