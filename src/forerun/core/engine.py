"""The one decode loop: admit, draft, forward, verify, commit, observe."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from forerun.core.budget import Budget
from forerun.core.prefixes import PrefixCache
from forerun.core.protocols import MAX_ROWS, Backend, Drafter, Feed, Logits, TopK
from forerun.core.request import Request
from forerun.core.tree import Source, Tree
from forerun.core.verify import verify

MAX_BATCH = 32


@dataclass(slots=True)
class _Slot:
    request: Request
    cache: Any
    prefilled: int = 0

    @property
    def decoding(self) -> bool:
        return self.prefilled == self.request.prompt_length

    @property
    def cached(self) -> list[int]:
        return self.request.tokens[: -1 if self.decoding else self.prefilled]


class Engine:
    """Not thread-safe. With no drafter it decodes plainly."""

    def __init__(self, backend: Backend, drafter: Drafter | None, budget: Budget, max_batch: int = MAX_BATCH) -> None:
        self.backend = backend
        self.drafter = drafter
        self.budget = budget
        self.prefixes = PrefixCache(0)
        self.on_end: Callable[[Request, Any], None] | None = None  # gets each request that has ended, and its cache
        self._max_batch = min(max_batch, (MAX_ROWS - backend.prefill_rows) // budget.least_nodes)
        self._waiting: deque[Request] = deque()
        self._slots: dict[Request, _Slot] = {}

    @property
    def busy(self) -> bool:
        return bool(self._slots or self._waiting)

    def submit(self, *requests: Request) -> None:
        """Requests that are submitted together are steered to end together."""
        for request in requests:
            request.cohort = requests[0].cohort
        self._waiting.extend(requests)

    def sweep(self, *, keep_caches: bool = True) -> None:
        """Lets go of the requests that have ended."""
        for request in [request for request in self._slots if request.finish_reason]:
            slot, memento = self._slots.pop(request), self.drafter and self.drafter.forget(request)
            if keep_caches:
                self.prefixes.keep(request.owner, slot.cached, slot.cache, memento)
                if self.on_end:
                    self.on_end(request, slot.cache)
        while self._waiting and self._waiting[0].finish_reason:
            self._waiting.popleft()

    def step(self) -> list[Request]:
        """Makes one pass, and returns the requests that took part in it."""
        while self._waiting and len(self._slots) < self._max_batch:
            request = self._waiting.popleft()
            if not request.finish_reason:
                self._slots[request] = self._admit(request)
        requests = list(self._slots)
        try:
            return self._advance() if requests else []
        except BaseException:
            # Tokens and caches may now disagree, so none of these requests can go on.
            for request in requests:
                request.finish_reason = "cancelled"
            self.sweep(keep_caches=False)
            raise

    def _admit(self, request: Request) -> _Slot:
        found = self.prefixes.find(request.owner, request.tokens)
        if not found:
            return _Slot(request, self.backend.open())
        prefix, request.stats.cached_tokens = found
        if self.drafter:
            self.drafter.resume(request, prefix.memento, request.stats.cached_tokens)
        return _Slot(request, self.backend.fork(prefix.cache, request.stats.cached_tokens), request.stats.cached_tokens)

    def _advance(self) -> list[Request]:
        start = perf_counter()
        slots = [slot for slot in self._slots.values() if slot.decoding]
        requests = [slot.request for slot in slots]
        chunks = self._prompt_chunks()
        drafted = None
        if self.drafter and slots:
            drafted = self.budget.draft(self.drafter, requests, bool(chunks))
        trees = drafted or [Tree.root(request.tokens[-1]) for request in requests]
        feeds = [
            Feed(slot.cache, tree.tokens, tree.parents, len(tree), slot.request.sampler)
            for slot, tree in zip(slots, trees, strict=True)
        ]

        before_pass = perf_counter()
        logits = self.backend.forward(feeds + [feed for _, feed in chunks])
        pass_seconds = perf_counter() - before_pass

        row, paths = 0, []
        for slot, tree in zip(slots, trees, strict=True):
            paths.append(verify(tree, logits[row : row + len(tree)], slot.request))
            self.backend.commit(slot.cache, paths[-1])
            row += len(tree)
        if self.drafter and self.drafter.reads_states:
            self._pass_on_states([*zip(slots, feeds, strict=True), *chunks], paths)
        if drafted:
            before_observing = perf_counter()
            self._observe(requests, trees, paths, logits[:row])
            if not chunks:
                self.budget.record(pass_seconds, before_pass - start + perf_counter() - before_observing)
        for slot, feed in chunks:
            self._take_chunk(slot, feed, logits[row : row + feed.scored])
            row += feed.scored

        seconds = perf_counter() - start
        for request, tree, path in zip(requests, trees, paths, strict=True):
            stats = request.stats
            stats.steps += 1
            stats.decoded_tokens += len(path)
            stats.drafted_tokens += len(tree) - 1
            stats.decode_seconds += seconds
            stats.model_seconds += pass_seconds
        for slot, _ in chunks:
            slot.request.stats.prefill_seconds += seconds
            requests.append(slot.request)
        self.sweep()
        return requests

    def _prompt_chunks(self) -> list[tuple[_Slot, Feed]]:
        chunks, spare = [], self.backend.prefill_rows
        for slot in self._slots.values():
            if spare and not slot.decoding:
                tokens = slot.request.tokens[slot.prefilled : slot.prefilled + spare]
                is_last = slot.prefilled + len(tokens) == slot.request.prompt_length
                scored = len(tokens) if self.drafter and self.drafter.reads_prompts else int(is_last)
                chunks.append((slot, Feed.chain(slot.cache, tokens, scored, slot.request.sampler if is_last else None)))
                spare -= len(tokens)
        return chunks

    def _take_chunk(self, slot: _Slot, feed: Feed, logits: Logits) -> None:
        self.backend.commit(slot.cache, list(range(len(feed.tokens))))
        slot.prefilled += len(feed.tokens)
        if self.drafter and feed.scored:
            self.drafter.observe_prompt(slot.request, slot.prefilled, self.backend.top_k(logits, self.drafter.top_k))
        if slot.decoding:
            slot.request.advance(logits[-1])
            slot.request.sources.append(Source.MODEL)

    def _pass_on_states(self, fed: list[tuple[_Slot, Feed]], paths: list[list[int]]) -> None:
        """The trees come first in `fed`, each with its path. A prompt's chunk is kept whole."""
        assert self.drafter
        states, row = self.backend.states(), 0
        for index, (slot, feed) in enumerate(fed):
            rows = states[row : row + len(feed.tokens)]
            self.drafter.observe_states(slot.request, rows[paths[index]] if index < len(paths) else rows)
            row += len(rows)

    def _observe(self, requests: list[Request], trees: list[Tree], paths: list[list[int]], logits: Logits) -> None:
        assert self.drafter
        top, row = self.backend.top_k(logits, self.drafter.top_k), 0
        for request, tree, path in zip(requests, trees, paths, strict=True):
            rows = slice(row, row + len(tree))
            self.drafter.observe(request, tree, path, TopK(top.tokens[rows], top.probabilities[rows]))
            row = rows.stop
