"""The one decode loop: admit, draft, forward, verify, commit, observe."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

from forerun.core.budget import Budget
from forerun.core.gate import Account, Gate
from forerun.core.prefixes import PrefixStore
from forerun.core.protocols import MAX_ROWS, Backend, Drafter, Feed, Logits, Pass, Recorder, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.scheduler import Limits, Scheduler, Slot
from forerun.core.tree import Source, Tree
from forerun.core.verify import verify

_LIKELY_GAIN = 0.3  # tokens that drafting adds to a step, until that has been measured


class _Work(NamedTuple):
    """One request's part in a pass: a tree to verify or, without one, a chunk of its prompt."""

    slot: Slot
    feed: Feed[Any]
    tree: Tree | None


@contextmanager
def _blamed(*slots: Slot) -> Iterator[None]:
    """After an error, tokens and caches may disagree, so these requests end. The others go on."""
    try:
        yield
    except BaseException as error:
        for slot in slots:
            slot.request.fail(error)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise


class Engine:
    """Not thread-safe. With no drafter it decodes plainly."""

    def __init__(
        self,
        backend: Backend[Any],
        drafter: Drafter | None,
        budget: Budget,
        gate: Gate,
        limits: Limits,
        recorder: Recorder | None = None,
        store: PrefixStore | None = None,
    ) -> None:
        self.backend, self.drafter, self.budget, self._recorder = backend, drafter, budget, recorder
        self._gate, self._drafting = gate, Account(gain=_LIKELY_GAIN)
        fitting = (MAX_ROWS - backend.prefill_rows) // budget.least_nodes
        fitting = min(fitting, backend.max_batch, backend.max_drafts // max(budget.least_nodes - 1, 1))
        self.scheduler = Scheduler(backend, drafter, replace(limits, max_batch=min(limits.max_batch, fitting)), store)

    def step(self) -> list[Request]:
        """Makes one pass, and returns the requests that took part in it."""
        scheduler = self.scheduler
        scheduler.admit()
        slots = [slot for slot in scheduler.slots if slot.request.ready() and not slot.awaits_store]
        try:
            with _blamed(*slots):
                if slots:
                    self._advance(slots)
        finally:
            scheduler.release_ended()
        return [slot.request for slot in slots]

    def _advance(self, slots: list[Slot]) -> None:
        start = perf_counter()
        decoding = [slot for slot in slots if slot.decoding]
        requests = [slot.request for slot in decoding]
        paced = self.scheduler.paces(slots)
        chunks = [self._chunk(slot, count) for slot, count in self.scheduler.chunks(slots, paced)]
        drafted, judged = None, self._gate.judged_seconds
        if self.drafter and requests and self._gate.admits(self._drafting, 1, len(requests)):
            drafted = self.budget.draft(self.drafter, requests, bool(chunks) and not paced)
        trees = drafted or [Tree.root(request.tokens[-1]) for request in requests]
        works = [
            _Work(slot, Feed(slot.cache, tree.tokens, tree.parents, len(tree), slot.request.sampler), tree)
            for slot, tree in zip(decoding, trees, strict=True)
        ]
        # A network has accounts of its own. If its time counted here too, a useless one would stop all drafting.
        drafting_seconds = perf_counter() - start - (self._gate.judged_seconds - judged)
        pass_seconds, observing_seconds = self._run([*works, *chunks], observes=bool(drafted))
        if drafted and not chunks and pass_seconds:
            self.budget.record(pass_seconds)
            self._gate.record(self._drafting, 1, len(requests), self.budget.gain, drafting_seconds + observing_seconds)

        seconds = perf_counter() - start
        if not chunks:
            self._gate.record_step(sum(sum(tree.reach) for tree in trees), seconds)
        if paced or not chunks:
            self.scheduler.pacer.record(sum(len(chunk.feed.tokens) for chunk in chunks), seconds)
        for request, tree in zip(requests, trees, strict=True):
            request.count_step(tree, seconds, pass_seconds)
        for chunk in chunks:
            chunk.slot.request.count_prefill(chunk.slot.prefilled, seconds)

    def _chunk(self, slot: Slot, count: int) -> _Work:
        request, end = slot.request, slot.prefilled + count
        picks = end == len(request.tokens)
        n_logits = count if request.owes_scores or (self.drafter and self.drafter.reads_prompts) else int(picks)
        tokens = request.tokens[slot.prefilled : end]
        return _Work(slot, Feed.chain(slot.cache, tokens, n_logits, request.sampler if picks else None), None)

    def _run(self, works: Sequence[_Work], *, observes: bool) -> tuple[float, float]:
        """The seconds of the pass, and of the drafter's learning from it. Both are 0 if the pass failed."""
        drafter, recorder = self.drafter, self._recorder
        wanted = drafter.needs([work.slot.request for work in works]) if drafter else None
        needs = StateNeeds.joined([wanted, recorder.needs]) if recorder else wanted
        start = perf_counter()
        try:
            logits, states = self.backend.forward(Pass([work.feed for work in works], needs))
        except Exception:
            if len(works) == 1:
                raise
            # The caches are as they were, so each can try alone, which shows whose fault it was.
            for work in works:
                with _blamed(work.slot):
                    self._run([work], observes=observes)
            return 0, 0
        pass_seconds = perf_counter() - start

        outcomes, row, node = [], 0, 0
        for work in works:
            slot, feed, tree = work
            rows = slice(row, row := row + feed.n_logits)
            nodes = slice(node, node := node + (len(feed.tokens) if needs and needs.every_node else feed.n_logits))
            with _blamed(slot):
                longest = math.inf if slot.is_long else self.backend.short_context or math.inf
                path = verify(tree, logits[rows], slot.request, longest) if tree else list(range(len(feed.tokens)))
                self.backend.commit(slot.cache, path)
                own = States(states.taps, states.values[nodes], slot.cache) if states and nodes.start < node else None
                outcomes.append((work, path, rows, own))

        start = perf_counter()
        has_prompt = not works[-1].tree  # the trees come first in a pass
        ranks = drafter.top_k if drafter and (observes or has_prompt) else 0
        top = self.backend.top_k(logits, max(ranks, recorder.top_k if recorder else 0))
        for work, path, rows, own_states in outcomes:
            if not work.slot.request.error:
                with _blamed(work.slot):
                    self._show(work, path, top.part(rows), own_states, observes=observes)
        observing_seconds = perf_counter() - start

        for (slot, feed, tree), _, rows, _ in outcomes:
            if not (tree or slot.request.error):
                with _blamed(slot):
                    self._take_chunk(slot, feed, logits[rows])
        return pass_seconds, observing_seconds

    def _show(self, work: _Work, path: list[int], top: TopK, states: States | None, *, observes: bool) -> None:
        """Shows the drafter and the recorder what the pass has computed for one request."""
        (slot, feed, tree), drafter, recorder = work, self.drafter, self._recorder
        request = slot.request
        end = len(request.tokens) - 1 if tree else slot.prefilled + len(feed.tokens)
        if drafter and states:
            drafter.observe_states(request, states.at(path) if tree else states, end)
        if drafter and tree and observes:
            drafter.observe(request, tree, path, top.part(slice(None), drafter.top_k))
        elif drafter and not tree and feed.n_logits:
            drafter.observe_prompt(request, end, top.part(slice(None), drafter.top_k))
        if recorder and states and feed.sampler:
            nodes = tree or Tree.root(feed.tokens[-1])
            last = slice(-len(nodes), None)
            recorder.observe(
                request, nodes, path if tree else [0], states.at(last), top.part(last, recorder.top_k), not tree
            )

    def _take_chunk(self, slot: Slot, feed: Feed[Any], logits: Logits) -> None:
        self.scheduler.advance_prefill(slot, len(feed.tokens))
        if slot.request.owes_scores:
            slot.request.score_prompt(slot.prefilled - feed.n_logits, map(logits.__getitem__, range(feed.n_logits)))
        if feed.sampler and not slot.request.room:
            slot.request.finish_reason = "length"
        elif feed.sampler:
            slot.request.advance(logits[-1])
            slot.request.sources.append(Source.MODEL)
