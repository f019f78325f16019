"""A drafter for each API key, so that nothing learned from one user's text shows in another's guesses."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from forerun.core.protocols import Drafter, TopK
from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Tree


class OwnDrafters(Drafter):
    """It also spares requests that want no drafting, and lets grammars steer the others' trees."""

    def __init__(self, example: Drafter, drafter_of: Callable[[Any], Drafter]) -> None:
        self.top_k, self.reads_states, self.refines = example.top_k, example.reads_states, example.refines
        self._of = drafter_of

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return self._trees(requests, nodes, lambda drafter, own: drafter.propose(own, nodes, floor))

    def refine(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        return self._trees(requests, nodes, lambda drafter, own: drafter.refine(own, nodes, floor))

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        if request.drafts:
            self._of(request.owner).observe(request, tree, path, top)

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        if request.drafts:
            self._of(request.owner).observe_prompt(request, end, top)

    def observe_states(self, request: Request, states: Floats) -> None:
        self._of(request.owner).observe_states(request, states)  # a later turn may want drafting

    def forget(self, request: Request) -> None:
        self._of(request.owner).forget(request)

    def snapshot(self, request: Request) -> Any:
        return self._of(request.owner).snapshot(request)

    def resume(self, request: Request, snapshot: Any, length: int) -> None:
        self._of(request.owner).resume(request, snapshot, length)

    def _trees(
        self, requests: Sequence[Request], nodes: int, draft: Callable[[Drafter, list[Request]], list[Tree]]
    ) -> list[Tree]:
        by_owner: dict[Hashable, list[Request]] = defaultdict(list)
        for request in requests:
            if request.drafts:
                by_owner[request.owner].append(request)
        trees = {}
        for owner, own in by_owner.items():
            for request, tree in zip(own, draft(self._of(owner), own), strict=True):
                constraint = request.sampler.constraint
                trees[request] = constraint.steer(tree, nodes) if constraint else tree
        return [trees.get(request) or Tree.root(request.tokens[-1]) for request in requests]
