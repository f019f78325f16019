"""A block drafter as a draft network. One pass starts a tree, and ranking its nodes then costs little."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from forerun import _native
from forerun.core.protocols import Feed, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Source
from forerun.drafting.network import DraftNetwork, Query, StoredState, in_passes
from forerun.heads.block import BlockDrafter
from forerun.heads.vocabulary import Shortlists

_BACKLOG = 32  # states that may wait, so that those of a whole batch share one reading of the weights
_SCORED_AT_ONCE = 8  # slots, over all requests. Reading the output layer a second time costs as much as so many rows
_LEAST_SLOTS = 3
# A slot costs about a seventh of one of the model's rows. It stays while so many of the recent trees reach it.
_LEAST_USE = 0.2
_USE_MEMORY = 1 - 1 / 16  # for each step


@dataclass
class _Context:
    """One request's cache, and the block of its last tree."""

    drafter: BlockDrafter[Any]
    cache: Any
    positions: list[int] = field(default_factory=list)  # of the states in the cache, and of those that wait
    waiting: list[Floats] = field(default_factory=list)
    outputs: Sequence[Floats] = ()  # [slot]
    scores: list[Any] = field(default_factory=list)  # of the first slots
    depths: list[int] = field(default_factory=list)  # of the tree's nodes


class BlockNetwork(DraftNetwork):
    source, one_pass, likely_gain = Source.DRAFT_MODEL, True, 1.5

    def __init__(self, drafter: BlockDrafter[Any]) -> None:
        self._drafter, self._spec = drafter, drafter.spec
        self.name, self.depth, self.token_bytes = drafter.spec.name, drafter.spec.slots, drafter.token_bytes
        self._needs = StateNeeds(self._spec.taps, every_node=True, last=self._spec.reads_last_state)
        self._contexts = WeakKeyDictionary[Request, _Context]()
        self._shortlists = Shortlists(drafter.shortlist)
        self._use = np.ones(self.depth)  # [slot]: the share of the recent trees that had a node to rank at its depth
        self._reached: list[list[int]] = []  # the depths of the last step's trees

    @property
    def key(self) -> str:
        return self._drafter.key

    @property
    def slots(self) -> int:
        """The length of the next blocks. It grows again when trees ask for the slot after the last."""
        return max(int((self._use > _LEAST_USE).sum()), min(_LEAST_SLOTS, self.depth))

    def needs(self, requests: Sequence[Request]) -> StateNeeds:
        return self._needs

    def observe_states(self, request: Request, states: States, end: int) -> None:
        """A stretch whose states never came is left out, and the positions after it move up."""
        context = self._contexts.get(request) or self._open(request)
        rows = states.of(self._spec.taps)[:, : self._spec.state_width]
        context.positions += range(end - len(rows), end)
        context.waiting += list(rows)
        if len(context.waiting) >= _BACKLOG:
            self._read([context])

    def unread(self, request: Request) -> int | None:
        context = self._contexts.get(request)
        return 0 if context and context.positions[-1:] == [len(request.tokens) - 2] else None

    def rows(self, queries: Sequence[Query]) -> int:
        return len(queries) * (self.slots + (not self._spec.root_predicts))

    def rank(self, queries: Sequence[Query]) -> TopK:
        contexts = [self._contexts[query.request] for query in queries]
        if queries[0].parents[0] < 0:
            self._start([query.request for query in queries], contexts)
        nodes = []
        for context, (request, parents, tokens) in zip(contexts, queries, strict=True):
            for parent, token in zip(parents, tokens, strict=True):
                context.depths.append(depth := context.depths[parent] + 1 if parent >= 0 else 0)
                nodes.append((context, depth, token, self._shortlists.of(request)))
        self._score(queries, contexts)
        # Nodes past the block get no ranking, and are left to the other sources.
        top = TopK(*(np.zeros((len(nodes), _native.RANKS), kind) for kind in (np.int32, np.float32)))  # type: ignore[arg-type]
        if rows := [row for row, (context, depth, _, _) in enumerate(nodes) if depth < len(context.scores)]:
            owners, depths, previous, shortlists = zip(*(nodes[row] for row in rows), strict=True)
            scores = [owner.scores[depth] for owner, depth in zip(owners, depths, strict=True)]
            top.tokens[rows], top.probabilities[rows] = self._drafter.rank(scores, list(previous), shortlists)
        return top

    def forget(self, request: Request) -> None:
        if context := self._contexts.pop(request, None):  # a kept prefix may still hold it
            context.outputs, context.scores = (), []

    def snapshot(self, request: Request) -> _Context | None:
        if context := self._contexts.get(request):
            self._read([context])  # states are far larger than their keys and values
        return context

    def resume(self, request: Request, snapshot: _Context | None, length: int) -> None:
        context = self._open(request)
        if isinstance(snapshot, _Context) and snapshot.drafter is self._drafter:
            self._read([snapshot])
            context.positions = snapshot.positions[: bisect_left(snapshot.positions, length)]
            context.cache = self._drafter.fork(snapshot.cache, len(context.positions))

    def open(self) -> Any:
        return self._drafter.open()

    def stored(self, snapshot: Any) -> StoredState | None:
        if not (isinstance(snapshot, _Context) and snapshot.drafter is self._drafter):
            return None
        self._read([snapshot])
        cache = self._drafter.fork(snapshot.cache, len(snapshot.positions))
        return StoredState(self.key, cache, list(snapshot.positions), np.empty((0, 0), np.float32), 0)

    def restored(self, state: StoredState) -> _Context:
        return _Context(self._drafter, state.cache, state.positions)

    def _open(self, request: Request) -> _Context:
        self._contexts[request] = context = _Context(self._drafter, self._drafter.open())
        return context

    def _read(self, contexts: Sequence[_Context]) -> None:
        if contexts := [context for context in contexts if context.waiting]:
            chains = [Feed.chain(context.cache, [0] * len(context.waiting), 0) for context in contexts]
            for part in in_passes(chains):
                self._drafter.add_context(
                    chains[part], np.array([row for one in contexts[part] for row in one.waiting])
                )
                for context in contexts[part]:
                    context.waiting = []

    def _start(self, requests: Sequence[Request], contexts: Sequence[_Context]) -> None:
        if self._reached:
            deepest = np.array([max(depths, default=0) for depths in self._reached])
            self._use = _USE_MEMORY * self._use + (1 - _USE_MEMORY) * (deepest[:, None] >= range(self.depth)).mean(0)
        self._read(contexts)
        slots, blocks = self.slots, []
        masks = [self._spec.mask_token] * (slots - self._spec.root_predicts)
        for request, context in zip(requests, contexts, strict=True):
            self._shortlists.update(request)
            blocks.append(Feed.chain(context.cache, [request.tokens[-1], *masks], slots))
        outputs = np.concatenate([self._drafter.forward(blocks[part]) for part in in_passes(blocks)])
        for context, own in zip(contexts, np.split(outputs, len(blocks)), strict=True):
            context.outputs, context.scores, context.depths = list(own), [], []
        self._reached = [context.depths for context in contexts]

    def _score(self, queries: Sequence[Query], contexts: Sequence[_Context]) -> None:
        """The slots that the trees have reached, and a few more if there is room."""
        behind = [
            (context, self._shortlists.of(query.request))
            for query, context in zip(queries, contexts, strict=True)
            if len(context.scores) <= min(max(context.depths), len(context.outputs) - 1)
        ]
        wanted = []
        for context, shortlist in behind:
            done = len(context.scores)
            end = max(max(context.depths) + 1, done + max(_SCORED_AT_ONCE // len(behind), 2))
            wanted += [(context, output, shortlist) for output in context.outputs[done:end]]
        if wanted:
            owners, outputs, shortlists = zip(*wanted, strict=True)
            for owner, scores in zip(owners, self._drafter.score(np.array(outputs), shortlists), strict=True):
                owner.scores.append(scores)
