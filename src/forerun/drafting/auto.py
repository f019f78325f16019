"""The default drafter: recycled probabilities and copies, weighed into one calibrated probability."""

import enum
from collections.abc import Sequence

from forerun import _native
from forerun.core.protocols import Drafter, TopK
from forerun.core.request import Request
from forerun.core.tree import Tree

TABLE_SLOTS = 960_000  # of 32 bytes
_UNUSED_SLOTS = 64
_NOISE_DEPTH = 4  # levels of a tree that see the sampler's noise, unless a network drafts deeper


class Use(enum.IntFlag):
    """The drafter's sources, to be switched off in ablations. The values are those of csrc/draft/evidence.h."""

    ORDER_1 = 1
    LONGER_ORDERS = 2
    RECENT = 4
    COPIES = 8
    RUNNERS_UP = 16
    SIBLING = 32
    NOISE = 64
    REJECTED = 128
    SKIP = 256
    ALL = 511


class AutoDrafter(Drafter):
    top_k = _native.RANKS

    def __init__(
        self, vocab_size: int, uses: Use = Use.ALL, *, table: bool = True, reads_prompts: bool = False
    ) -> None:
        """Logits at every position of a prompt slow its pass by more than they later save, unless it is warming."""
        self.has_table = table and bool(uses & (Use.ORDER_1 | Use.LONGER_ORDERS | Use.SKIP))
        self.core = _native.Drafter(vocab_size, TABLE_SLOTS if self.has_table else _UNUSED_SLOTS, uses)
        self.reads_prompts = reads_prompts
        self._drafts: dict[Request, _native.Draft] = {}
        self._begun: dict[Request, _native.Draft] = {}  # a network has worked on their next trees

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        drafts = (self._begun.pop(request) if request in self._begun else self._begin(request) for request in requests)
        return [Tree(*draft.grow(nodes, floor)) for draft in drafts]

    def for_network(self, request: Request, depth: int) -> _native.Draft:
        """The tree that `propose` will give next, for a network's rankings to be added to."""
        self._begun[request] = draft = self._begin(request, max(depth, _NOISE_DEPTH))
        return draft

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        self._drafts[request].observe(tree.tokens, tree.parents, path, request.tokens[-1], *top)

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        self._draft(request).observe_prompt(end, *top)

    def forget(self, request: Request) -> None:
        self._drafts.pop(request, None)
        self._begun.pop(request, None)

    def _begin(self, request: Request, noise_depth: int = _NOISE_DEPTH) -> _native.Draft:
        draft = self._draft(request)
        sampler = request.sampler
        draft.begin(sampler.draws_ahead(min(noise_depth, request.room)) if sampler.noise_is_known else [])
        return draft

    def _draft(self, request: Request) -> _native.Draft:
        """The request's native side, brought up to its last token."""
        draft = self._drafts.get(request)
        if draft is None:
            temperature = request.sampler.options.temperature
            draft = self._drafts[request] = _native.Draft(
                self.core, list(request.prediction), request.prompt_length, temperature, list(request.respellings)
            )
        if draft.length < len(request.tokens):
            draft.extend(request.tokens[draft.length :])
        return draft
