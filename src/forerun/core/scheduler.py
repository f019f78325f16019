"""Continuous batching: which requests take part in a pass, with which caches, and within how much memory."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from forerun.core.marks import marks_of
from forerun.core.pacing import PrefillPacer
from forerun.core.prefixes import (
    LEAST_TOKENS,
    PAGE_TOKENS,
    Prefix,
    PrefixCache,
    PrefixStore,
    needs_long,
    other_pages,
    pages_for,
)
from forerun.core.protocols import Backend, Drafter
from forerun.core.request import Request

_HEADROOM = 128  # tokens that a request should be able to grow by, or admitting it is wasted work
_TIME_SLICE = 256  # tokens that a tenant's only request may make before it yields to a tenant with none


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_batch: int = 32
    cache_tokens: float = math.inf  # of running requests and kept prefixes together
    prefix_tokens: float = 0  # of kept prefixes alone
    paces_prompts: bool = False  # whether a prompt must leave other callers' answers a share of their speed
    whole_pages: bool = False  # as in PrefixCache


class Usage(NamedTuple):
    waiting: int
    running: int
    running_tokens: int
    kept_tokens: int


@dataclass(eq=False, slots=True)
class Slot:
    request: Request
    cache: Any
    known: int  # tokens to prefill: the prompt or, for a request that was preempted, all but its last token
    is_long: bool = False  # as in a Prefix
    prefilled: int = 0
    started: bool = False
    pages: list[int] = field(default_factory=list)  # caches that share a page have the same number for it
    other_pages: list[int] = field(default_factory=list)  # that its recurrent state and its windows count for
    marks: list[int] = field(default_factory=list)  # the lengths ahead at which its cache is to be kept
    awaits_store: bool = False  # it takes part in no pass until the PrefixStore has been asked, and has answered
    reading: Future[Prefix | None] | None = None

    @property
    def decoding(self) -> bool:
        return self.prefilled == self.known


class Scheduler:
    """Tenants share the batch evenly. A preempted request's cache may be computed again, to the same bits."""

    def __init__(
        self, backend: Backend[Any], drafter: Drafter | None, limits: Limits, store: PrefixStore | None = None
    ) -> None:
        self.limits = limits
        self.slots: list[Slot] = []  # oldest first
        self.pacer = PrefillPacer(backend.prefill_rows)
        self.running_tokens = self.kept_tokens = 0  # in whole pages, each counted once
        self._backend, self._drafter, self._store = backend, drafter, store
        self._queues: dict[Hashable, deque[Request]] = {}  # by tenant, the longest unserved first
        self._prefixes = PrefixCache(limits.prefix_tokens, backend.forgets, limits.whole_pages, backend.max_kept)
        self._page_numbers = count()
        self._changed = False  # whether anything has happened that could admit or preempt a request

    def usage_of(self, tenant: Hashable) -> Usage:
        """From any thread."""
        slots = [slot for slot in list(self.slots) if slot.request.tenant == tenant]
        running = {page for slot in slots for page in (*slot.pages, *slot.other_pages)}
        kept = self._prefixes.pages_of(tenant) - running
        return Usage(len(self._queues.get(tenant, ())), len(slots), len(running) * PAGE_TOKENS, len(kept) * PAGE_TOKENS)

    @property
    def busy(self) -> bool:
        return bool(self.slots or self._queues)

    def submit(self, *requests: Request) -> None:
        for request in requests:
            if not request.finish_reason:
                self._queues.setdefault(request.tenant, deque()).append(request)
        self._changed = True

    def sweep(self) -> None:
        """Lets go of the requests that were cancelled, whether they were running or waiting."""
        waiting = [request for queue in self._queues.values() for request in queue]
        self._queues = {}
        self.submit(*waiting)
        self.release_ended()

    def release_ended(self) -> None:
        ended = [slot for slot in self.slots if slot.request.finish_reason]
        for slot in ended:
            self._release(slot, keep=not slot.request.error)
        if ended:
            self._account()

    def admit(self) -> None:
        for slot in list(self.slots):
            self._grow(slot)
            if needs_long(self._backend, slot.request) and not slot.is_long:  # its cache must be computed anew
                self._preempt(slot, keep=True)
        if self._changed:
            self._admit()
        if self._store:
            self._ask(self._store)

    def _admit(self) -> None:
        while len(self.slots) > 1 and len(self._running_pages()) * PAGE_TOKENS > self.limits.cache_tokens:
            self._preempt(self._newest_of_busiest(), keep=False)
        while self._queues:
            running = Counter(slot.request.tenant for slot in self.slots)
            tenant = min(self._queues, key=running.__getitem__)
            if self._try_to_admit(tenant):
                continue
            victim = self._newest_of_busiest()
            lead, made = running[victim.request.tenant] - running[tenant], len(victim.request.tokens) - victim.known
            if lead < 2 and (running[tenant] or made < max(_TIME_SLICE, victim.known // 4)):
                break
            self._preempt(victim, keep=True)
        self._account()
        self._changed = False

    def _ask(self, store: PrefixStore) -> None:
        """One slot of a tenant at a time, as the others may then share what that one has read."""
        reading = set()
        for slot in self.slots:
            request = slot.request
            if slot.awaits_store and not slot.reading and request.tenant not in reading:
                self._resume(slot, *self._find(request, tokens := request.tokens[: slot.known]))
                slot.reading = store.read(request, tokens, slot.prefilled)
                slot.awaits_store = bool(slot.reading)
            if slot.reading and not slot.reading.done():
                reading.add(request.tenant)
            elif slot.reading:
                if prefix := None if slot.reading.exception() else slot.reading.result():  # a failure costs only time
                    self._resume(slot, prefix, len(prefix.tokens))
                slot.reading, slot.awaits_store, self._changed = None, False, True

    def paces(self, slots: list[Slot]) -> bool:
        """Whether a prompt in this pass would hold up another caller's answer."""
        decoding = {slot.request.cohort for slot in slots if slot.decoding}
        prefilling = {slot.request.cohort for slot in slots if not slot.decoding}
        return self.limits.paces_prompts and bool(decoding and prefilling) and len(decoding | prefilling) > 1

    def chunks(self, slots: list[Slot], paced: bool) -> Iterator[tuple[Slot, int]]:
        """How many more tokens of which prompts to compute. The nearest to its end goes first."""
        pending = [slot for slot in slots if not slot.decoding]
        spare = self.pacer.rows if paced else self._backend.prefill_rows
        reserved = -(-spare // 4)  # for the oldest, so that short prompts cannot starve a long one
        for slot in sorted(pending, key=lambda slot: slot.known - slot.prefilled):
            reserved = 0 if slot is pending[0] else reserved
            if spare > reserved:
                if not slot.started:  # another request may have computed the same tokens meanwhile
                    self._start(slot)
                rows = min(spare - reserved, min(slot.marks, default=slot.known) - slot.prefilled)
                spare -= rows
                yield slot, rows

    def advance_prefill(self, slot: Slot, tokens: int) -> None:
        slot.prefilled += tokens
        self._changed |= slot.decoding  # waiting requests may now share its pages
        if slot.marks and slot.marks[0] == slot.prefilled:
            del slot.marks[0]
            self._keep_mark(slot)
        elif self._store and slot.decoding and not self._backend.forgets:  # a kill must not lose a long prompt
            cache = self._backend.fork(slot.cache, slot.prefilled)
            self._store.write(slot.request, replace(self._as_prefix(slot), cache=cache))

    def _keep(self, request: Request, prefix: Prefix) -> None:
        self._prefixes.keep(prefix)
        if self._store:
            self._store.write(request, prefix)

    def _start(self, slot: Slot) -> None:
        request, slot.started = slot.request, True
        self._resume(slot, *self._find(request, request.tokens[: slot.known]))
        if self._backend.forgets and self._prefixes.capacity:
            parting = self._prefixes.parting(request.tenant, request.tokens[: slot.known])
            slot.marks = marks_of(request, slot.prefilled, parting)

    def _keep_mark(self, slot: Slot) -> None:
        prefix, length = self._as_prefix(slot), slot.prefilled
        shared = self._shared_pages(prefix, length)
        own = islice(self._page_numbers, len(prefix.pages) - len(shared))
        cache = self._backend.fork(slot.cache, length)
        self._keep(slot.request, replace(prefix, cache=cache, pages=[*shared, *own], prompt=None))
        self._changed = True
        for other in self.slots:  # those that lag behind may resume from it
            other.started &= other.request.tenant != slot.request.tenant or other.prefilled >= length

    def _try_to_admit(self, tenant: Hashable) -> bool:
        if len(self.slots) >= self.limits.max_batch:
            return False
        request = self._queues[tenant][0]
        known = max(request.prompt_length, len(request.tokens) - 1)
        prefix, length = self._find(request, request.tokens)
        shared = self._shared_pages(prefix, length)
        grown = len(request.tokens) + min(request.room, _HEADROOM)
        own = pages_for(grown) - len(shared) + other_pages(self._backend, grown)
        if self.slots and (len(self._running_pages().union(shared)) + own) * PAGE_TOKENS > self.limits.cache_tokens:
            return False
        queue = self._queues.pop(tenant)
        queue.popleft()
        if queue:
            self._queues[tenant] = queue
        is_long = needs_long(self._backend, request)
        self.slots.append(
            slot := Slot(request, self._backend.open_long() if is_long else self._backend.open(), known, is_long)
        )
        slot.awaits_store = bool(self._store) and not request.owes_scores
        self._resume(slot, prefix, length)
        return True

    def _newest_of_busiest(self) -> Slot:
        """Among tenants with one request each, it is the one that has made the most tokens since it was admitted."""
        running = Counter(slot.request.tenant for slot in self.slots)
        if max(running.values()) == 1:
            return max(self.slots, key=lambda slot: len(slot.request.tokens) - slot.known)
        return max(reversed(self.slots), key=lambda slot: running[slot.request.tenant])

    def _preempt(self, slot: Slot, *, keep: bool) -> None:
        self._release(slot, keep=keep)
        queue = self._queues.pop(slot.request.tenant, deque())
        queue.appendleft(slot.request)
        self._queues[slot.request.tenant] = queue

    def _release(self, slot: Slot, *, keep: bool) -> None:
        self.slots.remove(slot)
        self._changed = True
        if keep and slot.prefilled and self._prefixes.capacity:
            self._keep(slot.request, self._as_prefix(slot))
        if self._drafter:
            self._drafter.forget(slot.request)
        slot.request.release(slot.cache)

    def _grow(self, slot: Slot) -> None:
        length = len(slot.request.tokens)
        for pages, needed in (slot.pages, pages_for(length)), (slot.other_pages, other_pages(self._backend, length)):
            if needed > len(pages):
                pages += islice(self._page_numbers, needed - len(pages))
                self._changed = True

    def _running_pages(self) -> set[int]:
        return {page for slot in self.slots for page in (*slot.pages, *slot.other_pages)}

    def _account(self) -> None:
        running = self._running_pages()
        self.running_tokens = len(running) * PAGE_TOKENS
        self.kept_tokens = self._prefixes.trim(running, self.limits.cache_tokens - self.running_tokens)

    def _as_prefix(self, slot: Slot) -> Prefix:
        request = slot.request
        length = max(len(request.tokens) - 1, slot.prefilled) if slot.decoding else slot.prefilled
        text = np.array(request.tokens, np.int32)
        tokens, prompt = text[: length + bool(self._backend.state_bytes)], text[: request.prompt_length]
        self._grow(slot)
        snapshot = self._drafter and self._drafter.snapshot(request)
        pages = slot.pages[: pages_for(length)] + slot.other_pages[: other_pages(self._backend, length)]
        earliest = self._backend.earliest_fork(slot.cache, length)
        return Prefix(request.tenant, tokens, slot.cache, pages, snapshot, earliest, prompt, slot.is_long)

    def _find(self, request: Request, tokens: list[int]) -> tuple[Prefix | None, int]:
        """The cache, kept or in use, that shares the most with the request."""
        if not self._prefixes.capacity:
            return None, 0
        if request.owes_scores:
            tokens = tokens[: len(request.prompt_logprobs) + 1]
        others = [slot for slot in self.slots if slot.prefilled and slot.request.tenant == request.tenant]
        running = [self._as_prefix(slot) for slot in others if slot.request is not request]
        return self._prefixes.find(request.tenant, tokens, running, needs_long(self._backend, request))

    def _shared_pages(self, prefix: Prefix | None, length: int) -> list[int]:
        return prefix.pages[: length // PAGE_TOKENS] if prefix and self._backend.shares_pages else []

    def _resume(self, slot: Slot, prefix: Prefix | None, length: int) -> None:
        if prefix and length >= slot.prefilled + LEAST_TOKENS:
            slot.cache, slot.prefilled = self._backend.fork(prefix.cache, length), length
            slot.pages = self._shared_pages(prefix, length)
            if self._drafter:
                self._drafter.resume(slot.request, prefix.snapshot, length)
            slot.request.count_cached(length)
        self._grow(slot)
