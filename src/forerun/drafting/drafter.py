"""The engine's drafter. Each tenant has sources of its own, so that one user's text never drafts for another."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.core.protocols import Drafter, Follower, StateNeeds, States, TopK
from forerun.core.request import Request
from forerun.core.tree import Tree
from forerun.drafting.auto import AutoDrafter
from forerun.drafting.rounds import Rounds


@dataclass(eq=False)
class Sources:
    """What drafts for one tenant: a table and copying, or a baseline, and at most one network."""

    drafter: Drafter
    rounds: Rounds | None = None  # tenants may share it, and any thread may replace it
    own_names: tuple[str, ...] = ()  # of the drafter's sources

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.own_names, rounds.network.name) if (rounds := self.rounds) else self.own_names

    @property
    def follower(self) -> Follower:
        return rounds.network if (rounds := self.rounds) else self.drafter


class TenantsDrafter(Drafter):
    """It also leaves out requests that want no drafting, and lets grammars steer the others' trees."""

    def __init__(self, sources_of: Callable[[Request], Sources], example: Drafter, *, chains: int = 0) -> None:
        """All tenants' drafters are like `example`. With `chains`, trees are chains of at most so many nodes."""
        self._of, self._chains = sources_of, chains
        self.top_k, self.reads_prompts = example.top_k, example.reads_prompts

    def run_networks(self, requests: Sequence[Request], nodes: int, floor: float, prices: Sequence[float]) -> None:
        by_network = defaultdict[Rounds, list[tuple[Request, AutoDrafter]]](list)
        for request in requests:
            sources = self._of(request)
            if request.drafts and (rounds := sources.rounds) and isinstance(sources.drafter, AutoDrafter):
                by_network[rounds].append((request, sources.drafter))
        for rounds, own in by_network.items():
            if rounds.may_pay(len(own)):
                drafts = {request: drafter.for_network(request, rounds.network.depth) for request, drafter in own}
                rounds.run(drafts, nodes, floor, prices)

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        by_drafter = defaultdict[Drafter, list[Request]](list)
        for request in requests:
            if request.drafts:
                by_drafter[self._of(request).drafter].append(request)
        trees = {}
        for drafter, own in by_drafter.items():
            for request, tree in zip(own, drafter.propose(own, nodes, floor), strict=True):
                constraint = request.sampler.constraint
                steered = constraint.steer(tree, nodes) if constraint else tree
                trees[request] = steered.likeliest_chain().best(self._chains) if self._chains else steered
        return [trees.get(request) or Tree.root(request.tokens[-1]) for request in requests]

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        if request.drafts:
            self._of(request).drafter.observe(request, tree, path, top)

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        if request.drafts:
            self._of(request).drafter.observe_prompt(request, end, top)

    def needs(self, requests: Sequence[Request]) -> StateNeeds | None:
        in_use = (
            one for one in set(map(self._of, requests)) if not (rounds := one.rounds) or rounds.may_pay(len(requests))
        )
        return StateNeeds.joined(sources.follower.needs(requests) for sources in in_use)

    def observe_states(self, request: Request, states: States, end: int) -> None:
        self._of(request).follower.observe_states(request, states, end)  # a later turn may want drafting

    def forget(self, request: Request) -> None:
        sources = self._of(request)
        sources.drafter.forget(request)
        if rounds := sources.rounds:
            rounds.network.forget(request)

    def snapshot(self, request: Request) -> Any:
        return self._of(request).follower.snapshot(request)

    def resume(self, request: Request, snapshot: Any, length: int) -> None:
        self._of(request).follower.resume(request, snapshot, length)
