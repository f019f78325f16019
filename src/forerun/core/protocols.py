"""What the engine asks of a model and of a drafter."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.core.request import Request
from forerun.core.sampling import Floats
from forerun.core.tree import Tree

MAX_ROWS = 1024  # nodes in one pass, over all requests
MAX_TREE_NODES = 256


class Feed(NamedTuple):
    """One sequence's share of a pass. A chunk of a prompt is a chain."""

    cache: Any
    tokens: list[int]
    parents: list[int]
    scored: int  # how many of the last nodes need logits


class TopK(NamedTuple):
    """The model's likeliest tokens after each node, best first: [node, rank]."""

    tokens: NDArray[np.int32]
    probabilities: Floats


class Backend(Protocol):
    vocabulary: int
    context: int

    def open(self) -> Any:
        """An empty cache. Its memory is freed with the last reference to it."""

    def forward(self, feeds: Sequence[Feed]) -> Floats:
        """Logits for the scored nodes, feed after feed, valid until the next pass.

        A node sees its cache, its ancestors and itself, at the cache's length plus its depth.
        """

    def commit(self, cache: Any, path: list[int]) -> None:
        """Adds a path from the root of the last tree to the cache, and drops the other nodes."""

    def top_k(self, logits: Floats, k: int) -> TopK: ...


class Drafter(Protocol):
    """Only guesses: nothing that it returns can change an answer.

    A request may grow by steps that its drafter neither proposed for nor observed.
    """

    top_k: int  # how many of the model's likeliest tokens it wants to see
    reads_prompts: bool  # whether it wants them at every position of a prompt

    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        """For each request, a tree of at most `nodes` nodes. Guesses with a reach under `floor` are of no use."""

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        """`tree` was checked, and the request has gained a token for each node of `path`."""

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        """`top` belongs to the prompt's positions just before `end`."""

    def forget(self, request: Request) -> None: ...
