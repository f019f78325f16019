"""A small language model as a DraftNetwork. It reads a text late and only in part, since just the drafts can suffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun import _native
from forerun.core.protocols import Backend, Feed, Query, TopK
from forerun.core.request import Request
from forerun.drafters.network import in_passes

LEAST_CONTEXT = 256
_MAX_CONTEXT = 1024  # past this it starts afresh, which bounds its cache and its attention's time
_OPENING = 32  # tokens that it reads of the start of a long text
_WINDOW = 256  # that it reads of a long text in all
_GAP = 64  # the most that it reads of what has come since it last ran


class _Reading:
    """One request's cache, and behind it the tree of the last step, which starts with the text's latest tokens."""

    def __init__(self, cache: Any) -> None:
        self.cache, self.cached = cache, 0
        self.end = 0  # the place in the text where the tree starts
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.root = 0

    def accepted(self, text: list[int]) -> list[int]:
        """The tree's nodes that the text went through, short of its last token, whose logits are needed anew."""
        path = [-1]
        for node, (token, parent) in enumerate(zip(self.tokens, self.parents, strict=True)):
            if parent == path[-1] and (place := self.end + len(path) - 1) < len(text) - 1 and token == text[place]:
                path.append(node)
        return path[1:]

    def commit(self, backend: Backend[Any], path: list[int]) -> None:
        if path:
            backend.commit(self.cache, path)
            self.cached += len(path)

    def start(self, text: list[int], end: int) -> None:
        self.end, self.tokens, self.root = end, text[end:], len(text) - end - 1
        self.parents = list(range(-1, self.root))


class DraftModel:
    level_by_level = False

    def __init__(self, backend: Backend[Any], vocab_size: int) -> None:
        """`vocab_size` is that of the model that it drafts for. Either may have more padding."""
        self._backend, self._vocab_size = backend, vocab_size
        self._max_context = min(_MAX_CONTEXT, backend.max_context - LEAST_CONTEXT // 4)  # a tree needs the rest
        self._window = min(_WINDOW, self._max_context // 2)
        self._readings: dict[Request, _Reading] = {}

    def rank(self, queries: Sequence[Query]) -> TopK:
        backend, tops = self._backend, []
        feeds = [self._feed(query) for query in queries]
        for part in in_passes(feeds):
            tops.append(backend.top_k(backend.forward(feeds[part]), _native.RANKS))
        tokens, probabilities = (np.concatenate(column) for column in zip(*tops, strict=True))
        known = tokens < self._vocab_size
        return TopK(tokens * known, probabilities * known)

    def unread(self, request: Request) -> int:
        if reading := self._readings.get(request):
            return min(len(request.tokens) - 1 - reading.end - len(reading.accepted(request.tokens)), _GAP)
        return min(len(request.tokens) - 1, self._window)

    def forget(self, request: Request) -> None:
        self._readings.pop(request, None)

    def _feed(self, query: Query) -> Feed[Any]:
        request, parents, tokens = query
        starts = parents[0] < 0
        reading = self._catch_up(request) if starts else self._readings[request]
        computed = 0 if starts else len(reading.tokens)
        reading.tokens += tokens[starts:]
        reading.parents += (reading.root + parent for parent in parents[starts:])
        return Feed(reading.cache, self._known(reading.tokens), list(reading.parents), len(tokens), computed=computed)

    def _catch_up(self, request: Request) -> _Reading:
        backend, text, reading = self._backend, request.tokens, self._readings.get(request)
        if reading and reading.cached + len(reading.tokens) + _GAP < self._max_context:
            reading.commit(backend, path := reading.accepted(text))
            reading.start(text, max(reading.end + len(path), len(text) - _GAP))
            return reading
        self._readings[request] = reading = _Reading(backend.open())
        read = text[:-1] if len(text) <= self._window else text[:_OPENING] + text[_OPENING - self._window : -1]
        if read:
            backend.forward([Feed.chain(reading.cache, self._known(read), 0)._replace(with_states=False)])
            reading.commit(backend, list(range(len(read))))
        reading.start(text, len(text) - 1)
        return reading

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._backend.vocab_size else 0 for token in tokens]
