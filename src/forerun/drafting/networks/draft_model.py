"""A small language model as a DraftNetwork. It reads a text late and only in part, since just the drafts can suffer."""

from collections.abc import Sequence
from typing import Any

from forerun import _native
from forerun.core.protocols import Backend, Feed, Pass, TopK
from forerun.core.request import Request
from forerun.core.tree import Source
from forerun.drafting.network import DraftNetwork, Query, in_passes

LEAST_CONTEXT = 256
_MAX_CONTEXT = 1024  # past this it starts afresh, which bounds its cache and its attention's time
_OPENING = 32  # tokens that it reads of the start of a long text
_WINDOW = 256  # that it reads of a long text in all
_GAP = 64  # the most that it reads of what has come since it last ran


class _Context:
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


class DraftModel(DraftNetwork):
    name, source = "draft model", Source.DRAFT_MODEL

    def __init__(self, backend: Backend[Any], vocab_size: int) -> None:
        """`vocab_size` is that of the model that it drafts for. Either may have more padding."""
        self._backend, self._vocab_size = backend, vocab_size
        self._max_context = min(_MAX_CONTEXT, backend.max_context - LEAST_CONTEXT // 4)  # a tree needs the rest
        self._window = min(_WINDOW, self._max_context // 2)
        self._contexts: dict[Request, _Context] = {}

    def rank(self, queries: Sequence[Query]) -> TopK:
        backend, tops = self._backend, []
        feeds = [self._feed(query) for query in queries]
        for part in in_passes(feeds):
            tops.append(backend.top_k(backend.forward(Pass(feeds[part])).logits, _native.RANKS))
        tokens, probabilities = TopK.joined(tops)
        known = tokens < self._vocab_size
        return TopK(tokens * known, probabilities * known)

    def unread(self, request: Request) -> int:
        if context := self._contexts.get(request):
            return min(len(request.tokens) - 1 - context.end - len(context.accepted(request.tokens)), _GAP)
        return min(len(request.tokens) - 1, self._window)

    def catch_up(self, request: Request) -> None:
        context = self._start(request)
        self._read(context, context.tokens[:-1])
        context.end, context.tokens, context.parents = len(request.tokens) - 1, [], []  # the root is still to come

    def forget(self, request: Request) -> None:
        self._contexts.pop(request, None)

    def _feed(self, query: Query) -> Feed[Any]:
        request, parents, tokens = query
        starts = parents[0] < 0
        context = self._start(request) if starts else self._contexts[request]
        computed = 0 if starts else len(context.tokens)
        context.tokens += tokens[starts:]
        context.parents += (context.root + parent for parent in parents[starts:])
        return Feed(context.cache, self._known(context.tokens), list(context.parents), len(tokens), computed=computed)

    def _start(self, request: Request) -> _Context:
        backend, text, context = self._backend, request.tokens, self._contexts.get(request)
        if context and context.cached + len(context.tokens) + _GAP < self._max_context:
            context.commit(backend, path := context.accepted(text))
            context.start(text, max(context.end + len(path), len(text) - _GAP))
            return context
        self._contexts[request] = context = _Context(backend.open())
        self._read(
            context, text[:-1] if len(text) <= self._window else text[:_OPENING] + text[_OPENING - self._window : -1]
        )
        context.start(text, len(text) - 1)
        return context

    def _read(self, context: _Context, tokens: list[int]) -> None:
        if tokens:
            self._backend.forward(Pass([Feed.chain(context.cache, self._known(tokens), 0)]))
            context.commit(self._backend, list(range(len(tokens))))

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._backend.vocab_size else 0 for token in tokens]
