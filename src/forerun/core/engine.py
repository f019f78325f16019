"""The one decode loop: admit, draft, forward, verify, commit, observe."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from forerun.core.budget import Budget
from forerun.core.protocols import MAX_ROWS, Backend, Drafter, Feed, Logits, TopK
from forerun.core.request import Request
from forerun.core.scheduler import Scheduler, Slot
from forerun.core.tree import Source, Tree
from forerun.core.verify import verify

MAX_BATCH = 32


class Engine:
    """Not thread-safe. With no drafter it decodes plainly."""

    def __init__(self, backend: Backend, drafter: Drafter | None, budget: Budget, max_batch: int = MAX_BATCH) -> None:
        self.backend = backend
        self.drafter = drafter
        self.budget = budget
        self.scheduler = Scheduler(
            backend, drafter, min(max_batch, (MAX_ROWS - backend.prefill_rows) // budget.least_nodes)
        )
        self.on_end: Callable[[Request, Any], None] | None = None  # gets each request that has ended, and its cache
        self.isolates = False  # whether an error goes to its request's `error`, and the others go on, or is raised

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.slots or self.scheduler.waiting)

    def submit(self, *requests: Request) -> None:
        """Requests that are submitted together are steered to end together."""
        for request in requests:
            request.cohort = requests[0].cohort
        self.scheduler.waiting.extend(requests)

    def sweep(self) -> None:
        """Lets go of the requests that have ended."""
        scheduler = self.scheduler
        for slot in [slot for slot in scheduler.slots if slot.request.finish_reason]:
            scheduler.release(slot, keep=not slot.request.error)
            if self.on_end and not slot.request.error:
                self.on_end(slot.request, slot.cache)
        scheduler.waiting = deque(request for request in scheduler.waiting if not request.finish_reason)

    def step(self) -> list[Request]:
        """Makes one pass, and returns the requests that took part in it."""
        self.scheduler.admit()
        slots = list(self.scheduler.slots)
        try:
            return self._attempt(slots) if slots else []
        finally:
            self.sweep()

    def _attempt(self, slots: list[Slot]) -> list[Request]:
        with self._blamed(*slots):
            return self._advance(slots)
        return [slot.request for slot in slots]

    @contextmanager
    def _blamed(self, *slots: Slot) -> Iterator[None]:
        """After an error, tokens and caches may disagree, so none of these requests can go on."""
        try:
            yield
        except BaseException as error:
            for slot in slots:
                slot.request.error, slot.request.finish_reason = error, "cancelled"
            if not (self.isolates and isinstance(error, Exception)):
                raise

    def _advance(self, running: list[Slot]) -> list[Request]:
        start = perf_counter()
        slots = [slot for slot in running if slot.decoding]
        requests = [slot.request for slot in slots]
        chunks = [(slot, self._chunk(slot, count)) for slot, count in self.scheduler.chunks(running)]
        drafted = None
        if self.drafter and slots:
            drafted = self.budget.draft(self.drafter, requests, bool(chunks))
        trees = drafted or [Tree.root(request.tokens[-1]) for request in requests]
        feeds = [
            Feed(slot.cache, tree.tokens, tree.parents, len(tree), slot.request.sampler)
            for slot, tree in zip(slots, trees, strict=True)
        ]

        before_pass = perf_counter()
        try:
            logits = self.backend.forward(feeds + [feed for _, feed in chunks])
        except Exception:
            if not self.isolates or len(running) == 1:
                raise
            # The caches are as they were, so each can try alone, which shows whose fault it was.
            return [request for slot in running for request in self._attempt([slot])]
        pass_seconds = perf_counter() - before_pass

        row, paths = 0, []
        for slot, tree in zip(slots, trees, strict=True):
            paths.append([0])
            with self._blamed(slot):
                paths[-1] = verify(tree, logits[row : row + len(tree)], slot.request)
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
            with self._blamed(slot):
                self._take_chunk(slot, feed, logits[row : row + feed.n_logits])
            row += feed.n_logits

        seconds = perf_counter() - start
        for request, tree, path in zip(requests, trees, paths, strict=True):
            stats = request.stats
            stats.steps += 1
            stats.decoded_tokens += len(path)
            stats.drafted_tokens += len(tree) - 1
            request.drafted_predictions += tree.sources.count(Source.PREDICTED)
            stats.decode_seconds += seconds
            stats.model_seconds += pass_seconds
        for slot, _ in chunks:
            slot.request.stats.prefill_seconds += seconds
            requests.append(slot.request)
        return requests

    def _chunk(self, slot: Slot, count: int) -> Feed:
        request, end = slot.request, slot.prefilled + count
        picks = end == len(request.tokens)
        scored = count if self.drafter and self.drafter.reads_prompts else int(picks)
        return Feed.chain(slot.cache, request.tokens[slot.prefilled : end], scored, request.sampler if picks else None)

    def _take_chunk(self, slot: Slot, feed: Feed, logits: Logits) -> None:
        self.backend.commit(slot.cache, list(range(len(feed.tokens))))
        slot.prefilled += len(feed.tokens)
        if self.drafter and feed.n_logits:
            self.drafter.observe_prompt(slot.request, slot.prefilled, self.backend.top_k(logits, self.drafter.top_k))
        if feed.sampler:
            slot.request.advance(logits[-1])
            slot.request.sources.append(Source.MODEL)

    def _pass_on_states(self, fed: list[tuple[Slot, Feed]], paths: list[list[int]]) -> None:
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
            if not request.error:
                self.drafter.observe(request, tree, path, TopK(top.tokens[rows], top.probabilities[rows]))
            row = rows.stop
