"""Gemma 4's assistant as a draft network. From one step to the next, it keeps nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from forerun.core.protocols import Feed, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Source
from forerun.drafting.network import DraftNetwork, Query, in_passes
from forerun.heads.assistant import Assistant
from forerun.heads.vocabulary import Shortlists


class _Context(NamedTuple):
    cache: Any  # the model's
    state: Floats  # the model's, at the position before `end`
    end: int
    carried: list[Floats]  # what each node of the tree gives its children


class AssistantNetwork(DraftNetwork):
    name, source, needs_parents = "Gemma 4 assistant", Source.DRAFT_MODEL, True

    def __init__(self, assistant: Assistant[Any]) -> None:
        self._assistant, self._shortlists = assistant, Shortlists(assistant.shortlist)
        self._contexts = WeakKeyDictionary[Request, _Context]()

    def needs(self, requests: Sequence[Request]) -> StateNeeds:
        return StateNeeds()

    def observe_states(self, request: Request, states: States, end: int) -> None:
        self._contexts[request] = _Context(states.cache, states.values[-1:, -1].copy(), end, [])

    def unread(self, request: Request) -> int | None:
        context = self._contexts.get(request)
        return 0 if context and context.end == len(request.tokens) - 1 else None

    def rank(self, queries: Sequence[Query]) -> TopK:
        contexts, tops = [self._contexts[query.request] for query in queries], []
        if queries[0].parents[0] < 0:
            firsts = self._assistant.first_states(np.concatenate([context.state for context in contexts]))
            states = [[first] for first in firsts]
            for context, query in zip(contexts, queries, strict=True):
                context.carried.clear()
                self._shortlists.update(query.request)
        else:
            states = [
                [one.carried[parent] for parent in query.parents] for one, query in zip(contexts, queries, strict=True)
            ]
        feeds = [
            Feed.chain(one.cache, query.tokens, len(query.tokens)) for one, query in zip(contexts, queries, strict=True)
        ]
        for part in in_passes(feeds):
            owners = [query.request for query in queries[part] for _ in query.tokens]
            rows = np.array([row for own in states[part] for row in own])
            top, carried = self._assistant.forward(feeds[part], rows, list(map(self._shortlists.of, owners)))
            tops.append(top)
            for owner, row in zip(owners, carried, strict=True):
                self._contexts[owner].carried.append(row)
        return TopK.joined(tops)

    def forget(self, request: Request) -> None:
        self._contexts.pop(request, None)
