"""Which requests take part in a pass, with which caches, and within how much memory."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from forerun.core.prefixes import LEAST_TOKENS, PAGE_TOKENS, Prefix, PrefixCache
from forerun.core.protocols import Backend, Drafter
from forerun.core.request import Request

_HEADROOM = 128  # tokens that a request should be able to grow by, or admitting it is wasted work


@dataclass(eq=False, slots=True)
class Slot:
    request: Request
    cache: Any
    known: int  # tokens to prefill: the prompt or, for a request that was set aside, all but its last token
    prefilled: int = 0
    started: bool = False

    @property
    def decoding(self) -> bool:
        return self.prefilled == self.known

    @property
    def cached(self) -> list[int]:
        return self.request.tokens[: -1 if self.decoding else self.prefilled]


def _held(request: Request) -> int:
    return len(request.tokens) + PAGE_TOKENS


class Scheduler:
    """When memory runs short, the newest request is set aside. Its cache is later computed again, to the same bits."""

    def __init__(self, backend: Backend, drafter: Drafter | None, max_batch: int) -> None:
        self.waiting: deque[Request] = deque()
        self.slots: list[Slot] = []  # oldest first
        self.prefixes = PrefixCache(0)
        self.cache_tokens = math.inf  # of running requests and kept prefixes together
        self.rows_beside_answers = backend.prefill_rows  # prompt tokens in a pass that answers are waiting for
        self._backend, self._drafter, self._max_batch = backend, drafter, max_batch

    @property
    def held_tokens(self) -> int:
        return sum(_held(slot.request) for slot in self.slots)

    def admit(self) -> None:
        while len(self.slots) > 1 and self.held_tokens > self.cache_tokens:
            self.waiting.appendleft(self.slots[-1].request)
            self.release(self.slots[-1], keep=False)
        while self.waiting and len(self.slots) < self._max_batch:
            request = self.waiting[0]
            if self.slots and self.held_tokens + _held(request) + min(request.room, _HEADROOM) > self.cache_tokens:
                break
            self.waiting.popleft()
            if not request.finish_reason:
                slot = Slot(request, self._backend.open(), max(request.prompt_length, len(request.tokens) - 1))
                self.slots.append(slot)
                self._reuse(slot)
        self.prefixes.trim(self.cache_tokens - self.held_tokens)

    def release(self, slot: Slot, *, keep: bool) -> None:
        self.slots.remove(slot)
        if keep and slot.prefilled and self.prefixes.capacity:
            self.prefixes.keep(self._as_prefix(slot))
        if self._drafter:
            self._drafter.forget(slot.request)

    def chunks(self, slots: list[Slot]) -> Iterator[tuple[Slot, int]]:
        """How many more tokens of which prompts to compute. The nearest to its end goes first."""
        pending = [slot for slot in slots if not slot.decoding]
        if not pending:
            return
        spare = self._backend.prefill_rows if len(pending) == len(slots) else self.rows_beside_answers
        oldest, reserved = pending[0], spare // 4  # so that short prompts cannot starve a long one
        for slot in sorted(pending, key=lambda slot: slot.known - slot.prefilled):
            reserved = 0 if slot is oldest else reserved
            if spare > reserved:
                if not slot.started:
                    self._reuse(slot)
                    slot.started = True
                count = min(spare - reserved, slot.known - slot.prefilled)
                spare -= count
                yield slot, count

    def _as_prefix(self, slot: Slot) -> Prefix:
        return Prefix.of(
            slot.request.owner, slot.cached, slot.cache, self._drafter and self._drafter.snapshot(slot.request)
        )

    def _reuse(self, slot: Slot) -> None:
        """Starts from the cache, kept or in use, that shares the most with the request."""
        request = slot.request
        if not self.prefixes.capacity:
            return
        running = [self._as_prefix(other) for other in self.slots if other.prefilled and other is not slot]
        prefix, length = self.prefixes.find(request.owner, request.tokens[: slot.known], running)
        if prefix and length >= slot.prefilled + LEAST_TOKENS:
            slot.cache, slot.prefilled = self._backend.fork(prefix.cache, length), length
            if self._drafter:
                self._drafter.resume(request, prefix.snapshot, length)
            if not request.answer:
                request.stats.cached_tokens = length
