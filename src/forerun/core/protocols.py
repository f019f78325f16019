"""What the engine asks of a model and of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from forerun.core.request import Request
from forerun.core.sampling import Floats, Sampler
from forerun.core.tree import Tree

MAX_ROWS = 1024  # nodes in one pass, over all requests
MAX_TOP_K = 12  # that a drafter may ask of a back end
RANKS = 8  # that a network gives for each node, as in csrc/draft
PREFILL_ROWS = 96  # on a CPU: enough to hide the memory's delay, and whole register tiles

CacheT = TypeVar("CacheT")  # one sequence's KV cache, as a back end keeps it


class Feed(NamedTuple, Generic[CacheT]):
    """One sequence's share of a pass. A chunk of a prompt is a chain."""

    cache: CacheT
    tokens: list[int]
    parents: list[int]
    n_logits: int  # how many of the last nodes need logits
    sampler: Sampler | None = None  # that will pick from those logits
    computed: int = 0  # how many of the first nodes were in this cache's last pass. A back end need not run them again

    @classmethod
    def chain(cls, cache: CacheT, tokens: list[int], n_logits: int, sampler: Sampler | None = None) -> "Feed[CacheT]":
        return cls(cache, tokens, list(range(-1, len(tokens) - 1)), n_logits, sampler)

    def depths(self) -> list[int]:
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths

    def ancestry(self) -> NDArray[np.bool_]:
        """[node, node]: whether the second is the first, or one of its ancestors."""
        seen = np.eye(len(self.parents), dtype=bool)
        for node, parent in enumerate(self.parents[1:], 1):
            seen[node] |= seen[parent]
        return seen


class StateNeeds(NamedTuple):
    """Which hidden states a pass is to give."""

    taps: tuple[int, ...] = ()  # the layers whose input is wanted. The last layer's output, before its norm, follows
    every_node: bool = False  # or only the scored ones, so that the rest of a prompt need not be finished
    last: bool = True  # whether the last layer's output is read. If not, it may be zeros

    @classmethod
    def joined(cls, needs: Iterable["StateNeeds | None"]) -> "StateNeeds | None":
        if len(given := set(filter(None, needs))) < 2:
            return given.pop() if given else None
        taps = tuple(sorted({tap for one in given for tap in one.taps}))
        return cls(taps, any(one.every_node for one in given), any(one.last for one in given))


class States(NamedTuple):
    taps: tuple[int, ...]
    values: Floats  # [node, state, channel]: the input of each tapped layer, and then the last layer's output
    cache: Any = None  # the model's, which holds these nodes, if they are one request's

    def at(self, nodes: slice | list[int]) -> "States":
        return States(self.taps, self.values[nodes], self.cache)

    def of(self, taps: tuple[int, ...]) -> Floats:
        """[node, channel]: the states of these taps, and then the last, side by side."""
        values = self.values if taps == self.taps else self.values[:, [*map(self.taps.index, taps), -1]]
        return values.reshape(len(values), -1)


class Pass(NamedTuple, Generic[CacheT]):
    feeds: Sequence[Feed[CacheT]]
    states: StateNeeds | None = None


class Logits(Protocol):
    """[node, token]. A back end may give, in place of a row, the token that the feed's sampler picks from it."""

    def __len__(self) -> int: ...
    @overload
    def __getitem__(self, rows: int, /) -> Floats | int: ...
    @overload
    def __getitem__(self, rows: slice, /) -> "Logits": ...


class PassResult(NamedTuple):
    logits: Logits  # of each feed's last `n_logits` nodes, feed after feed. They are valid until the next pass
    states: States | None = None  # if the pass asked for them. The caller may keep them


class TopK(NamedTuple):
    """The model's likeliest tokens after each node, best first: [node, rank]."""

    tokens: NDArray[np.int32]
    probabilities: Floats

    @classmethod
    def empty(cls, rows: int, k: int) -> "TopK":
        return cls(np.empty((rows, k), np.int32), np.empty((rows, k), np.float32))

    @classmethod
    def joined(cls, parts: Iterable["TopK"]) -> "TopK":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def part(self, rows: slice, k: int | None = None) -> "TopK":
        return TopK(self.tokens[rows, :k], self.probabilities[rows, :k])


class ModelIdentity(NamedTuple):
    """What heads are found by, and made to fit."""

    name: str
    config: Any  # a ModelConfig
    fingerprint: Callable[[], str]  # it reads a tensor of every layer, so it is left until it is needed
    files: Any = None  # its ModelFiles, on a back end that runs all the drafters that may come with it


class Backend(Protocol[CacheT]):
    name: str
    vocab_size: int
    max_context: int
    short_context: int = 0  # with LongRoPE: a text of more tokens needs a cache from `open_long`, from its first on
    token_bytes: int  # of a cache, for as long as it keeps every token
    state_bytes: int = 0  # of a cache's recurrent state, whatever its length
    forgets: bool = False  # whether a cache may lose what a fork of its first tokens would need
    prefill_rows: int = PREFILL_ROWS  # prompt tokens in one pass
    verifies: bool = True  # whether a commit may drop nodes, as drafting needs
    branches: bool = True  # whether a node may have several children
    pads_trees: bool = False  # whether each tree of a pass costs as much as the largest
    shares_pages: bool = True  # whether a fork shares its source's full pages, or copies them
    samples_on_device: bool = False  # whether `forward` makes the picks of stateless samplers
    has_steps: bool = False  # whether a pass's cost jumps with its rows, as SteppedCosts has it
    on_gpu: bool = False  # where the rows between two jumps cost next to nothing
    cache_bytes: float | None = None  # that all its caches may take together, if its device decides that
    max_batch: int = MAX_ROWS  # caches in one pass
    max_kept: int = 256  # further caches. Each new request is compared with all
    max_drafts: int = MAX_ROWS  # draft tokens in one pass
    max_depth: int = MAX_ROWS  # nodes of a chain, if it has no `branches`

    @property
    def summary(self) -> str:
        """Where and how it computes."""

    @property
    def drafter_bytes(self) -> int:
        """Of the networks that have been loaded beside it, in the CPU's memory."""
        return 0

    def weights_read(self, rows: int) -> float:
        """About how much a pass reads, as a multiple of one row's. With experts, more rows read more."""
        return 1

    @property
    def identity(self) -> ModelIdentity | None:
        """None if its layers cannot be tapped."""
        return None

    @property
    def mtp(self) -> Any:
        """The weights of the model's own multi-token prediction layer, for `load_head`. None if there are none."""
        return None

    def load_head(self, weights: Any, progress: bool) -> Any:
        """Makes a Head, a BlockDrafter or an Assistant of its weights, as in forerun.heads. It needs an `identity`."""

    def open(self) -> CacheT:
        """An empty cache. Its memory is freed with the last reference to it."""

    def open_long(self) -> CacheT:
        return self.open()

    def other_bytes(self, length: int) -> int:
        """Of a cache, beside its `token_bytes`: its recurrent state, and its sliding windows."""
        return self.state_bytes

    def earliest_fork(self, cache: CacheT, length: int) -> int:
        """The fewest of its `length` tokens that a fork can have."""
        return length if self.state_bytes else 0

    def fork(self, cache: CacheT, length: int) -> CacheT:
        """A cache of the first `length` tokens of another, which is left as it is."""

    def forward(self, work: Pass[CacheT]) -> PassResult:
        """A node sees its cache, its ancestors and itself, at the cache's length plus its depth."""

    def commit(self, cache: CacheT, path: list[int]) -> None:
        """Adds a path from the root of the last tree to the cache, and drops the other nodes."""

    def top_k(self, logits: Logits, k: int) -> TopK: ...


class Recorder(Protocol):
    """It is shown every node that an answer's steps compute."""

    needs: StateNeeds
    top_k: int

    def observe(self, request: Request, tree: Tree, path: list[int], states: States, top: TopK, first: bool) -> None:
        """The `first` tree is a prompt's last token."""


class Follower:
    """Keeps something for each request, which goes with that request's KV cache."""

    def needs(self, requests: Sequence[Request]) -> StateNeeds | None:
        """The hidden states that it wants of a pass for these requests."""
        return None

    def observe_states(self, request: Request, states: States, end: int) -> None:
        """The hidden states at the request's positions just before `end`."""

    def forget(self, request: Request) -> None:
        """The request has ended, or has been preempted and will start again from an empty cache."""

    def snapshot(self, request: Request) -> Any:
        """What goes with the request's cache, for `resume`."""

    def resume(self, request: Request, snapshot: Any, length: int) -> None:
        """The request skips its first `length` positions, which it shares, and one token more, with an earlier one."""


class Drafter(Follower, ABC):
    """Only proposes: nothing that it returns can change an answer.

    A request may grow by steps that its drafter neither proposed for nor observed.
    """

    top_k: int = 0  # how many of the model's likeliest tokens it wants to see
    reads_prompts: bool = False  # whether it wants them at every position of a prompt

    def run_networks(self, requests: Sequence[Request], nodes: int, floor: float, prices: Sequence[float]) -> None:
        """Prepares `propose` with the same arguments. `prices` are what each further node of a tree costs in tokens."""

    @abstractmethod
    def propose(self, requests: Sequence[Request], nodes: int, floor: float) -> list[Tree]:
        """For each request, a tree of at most `nodes` nodes. Nodes with a reach under `floor` are of no use."""

    def observe(self, request: Request, tree: Tree, path: list[int], top: TopK) -> None:
        """`tree` was verified, and the request has gained a token for each node of `path`."""

    def observe_prompt(self, request: Request, end: int, top: TopK) -> None:
        """`top` belongs to the prompt's positions just before `end`."""
