"""A head as a draft network: Clover, Medusa, sprig, EAGLE-3 or a model's MTP layer."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from forerun.core.protocols import Feed, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.drafting.network import DraftNetwork, Query, StoredState, in_passes
from forerun.heads.spec import Head
from forerun.heads.vocabulary import Shortlists

_BACKLOG = 512  # states that wait for attention to read them. Older ones are left out: each sums up the text before it
_READS_PER_ROW = 6  # a state that is only read needs no last MLP and no output layer


@dataclass
class _Context:
    """How far the head has followed one request. Behind its cache lies the last step's tree."""

    head: Head[Any]
    cache: Any
    positions: list[int] = field(default_factory=list)  # of the states that have been read
    waiting: list[Floats] = field(default_factory=list)  # the states of the positions just before `end`
    end: int = 0
    tokens: list[int] = field(default_factory=list)  # of the tree, which starts with a chain up to the root
    parents: list[int] = field(default_factory=list)
    root: int = -1
    carried: list[Floats] = field(default_factory=list)  # what each node from the root on gives its children
    level: int = 0

    def settle(self) -> None:
        """Draft nodes are never kept: even an accepted one was computed from a guess of the model's state."""
        if self.tokens and self.head.spec.attends:
            self.head.commit(self.cache, list(range(self.root + 1)))
        self.tokens, self.carried, self.level = [], [], 0

    def start(self, request: Request, *, with_root: bool) -> tuple[Feed[Any], list[Floats]]:
        """The waiting states, and the chain of the tokens that followed them."""
        self.settle()
        first, count = self.end - len(self.waiting), len(self.waiting) - (not with_root)
        states, self.waiting = self.waiting[:count], self.waiting[count:]
        self.positions += range(first, first + count)
        feed = Feed.chain(self.cache, request.tokens[first + 1 : first + count + 1], int(with_root))
        self.tokens, self.parents, self.root = feed.tokens, feed.parents, count - 1
        return feed, states

    def extend(self, parents: list[int], tokens: list[int]) -> tuple[Feed[Any], list[Floats]]:
        computed, self.level = len(self.tokens), self.level + 1
        self.tokens, self.parents = self.tokens + tokens, self.parents + [self.root + parent for parent in parents]
        feed = Feed(self.cache, self.tokens, self.parents, len(tokens), computed=computed)
        return feed, [self.carried[parent] for parent in parents]


class HeadNetwork(DraftNetwork):
    needs_parents = True

    def __init__(self, head: Head[Any]) -> None:
        self._head, self._spec = head, head.spec
        self.name, self.source, self.levels = head.spec.name, head.spec.source, head.spec.levels
        self._needs = StateNeeds(head.spec.taps, every_node=head.spec.attends, last=head.spec.reads_last_state)
        self.token_bytes = head.token_bytes
        self._contexts = WeakKeyDictionary[Request, _Context]()  # a tenant may get other heads in mid-answer
        self._shortlists = Shortlists(head.shortlist)

    @property
    def key(self) -> str:
        return self._head.key if self._spec.attends else ""

    def needs(self, requests: Sequence[Request]) -> StateNeeds:
        return self._needs

    def observe_states(self, request: Request, states: States, end: int) -> None:
        spec = self._spec
        if not set(spec.taps) <= set(states.taps):  # the pass was made for the heads before these
            return
        context, rows = self._contexts.get(request) or self._open(request), states.of(spec.taps)[:, : spec.state_width]
        if end == len(rows) and spec.starts_from_zeros:
            context.waiting = [np.zeros_like(rows[0])]
        elif end - len(rows) != context.end:
            context.waiting = []
        context.waiting, context.end = [*context.waiting, *rows][-_BACKLOG if spec.attends else -1 :], end

    def unread(self, request: Request) -> int | None:
        context = self._contexts.get(request)
        if context and context.waiting and context.end == len(request.tokens) - 1:
            return len(context.waiting) // _READS_PER_ROW
        return None

    def catch_up(self, request: Request) -> None:
        feed, states = self._contexts[request].start(request, with_root=False)
        self._head.forward(0, [feed], np.array(states), [])

    def rank(self, queries: Sequence[Query]) -> TopK:
        contexts, tops = [self._contexts[query.request] for query in queries], []
        for query in queries if queries[0].parents[0] < 0 else ():
            self._shortlists.update(query.request)
        inputs = [
            context.start(request, with_root=True) if parents[0] < 0 else context.extend(parents, tokens)
            for context, (request, parents, tokens) in zip(contexts, queries, strict=True)
        ]
        feeds = [feed for feed, _ in inputs]
        for part in in_passes(feeds):
            owners = [one for one, feed in zip(contexts[part], feeds[part], strict=True) for _ in range(feed.n_logits)]
            states = np.array([row for _, rows in inputs[part] for row in rows])
            shortlists = [self._shortlists.of(query.request) for query in queries[part] for _ in query.tokens]
            top, carried = self._head.forward(owners[0].level, feeds[part], states, shortlists)
            tops.append(top)
            for owner, row in zip(owners, carried, strict=True):
                owner.carried.append(row)
        return TopK.joined(tops) if len(tops) > 1 else tops[0]

    def forget(self, request: Request) -> None:
        self._contexts.pop(request, None)

    def snapshot(self, request: Request) -> _Context | None:
        return self._contexts.get(request) if self._spec.attends else None

    def resume(self, request: Request, snapshot: _Context | None, length: int) -> None:
        head, context = self._head, self._open(request)
        if not isinstance(snapshot, _Context) or snapshot.head is not head:
            return
        snapshot.settle()
        if (kept := bisect_left(snapshot.positions, length)) >= head.earliest_fork(snapshot.cache):
            context.cache, context.positions = head.fork(snapshot.cache, kept), snapshot.positions[:kept]
        if length <= snapshot.end:
            context.waiting = snapshot.waiting[: max(0, length - snapshot.end + len(snapshot.waiting))]
        context.end = length

    def open(self) -> Any:
        return self._head.open()

    def stored(self, snapshot: Any) -> StoredState | None:
        if not (self.key and isinstance(snapshot, _Context) and snapshot.head is self._head):
            return None
        snapshot.settle()
        cache = self._head.fork(snapshot.cache, len(snapshot.positions))
        return StoredState(
            self.key, cache, list(snapshot.positions), np.array(snapshot.waiting, np.float32), snapshot.end
        )

    def restored(self, state: StoredState) -> _Context:
        return _Context(self._head, state.cache, state.positions, list(state.waiting), state.end)

    def _open(self, request: Request) -> _Context:
        self._contexts[request] = context = _Context(self._head, self._head.open())
        return context
