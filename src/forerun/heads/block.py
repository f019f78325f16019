"""A block drafter: DFlash, DSpark or DFlash2. One pass guesses the tokens at several positions.

For each token of the text, the model's states are fused into one, of which every layer keeps a key and a value. The
block is the root and then mask tokens. Its slots attend to the text and to each other, and each gives the logits of
one position. DSpark adds to those a bias for the token before. DFlash2 rescores the best few by that token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import CacheT, Feed, TopK
from forerun.core.sampling import Floats
from forerun.heads.vocabulary import Shortlist
from forerun.models.config import ModelConfig

MAX_SLOTS = 64
CONVOLUTIONS = ("attention_conv", "mlp_conv")  # in the names of a layer's tensors


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    name: str
    block: ModelConfig  # its layers, and the scales of its embedding and its logits
    taps: tuple[int, ...]
    reads_last_state: bool
    slots: int  # that give a token, in the block that it was trained with
    root_predicts: bool  # whether each slot gives the next position. Otherwise each mask gives its own
    mask_token: int
    causal: tuple[bool, bool]  # whether a slot sees only earlier ones, in full layers and in sliding ones
    rank: int = 0  # of the tables through which the token before takes part
    candidates: int = 0  # of a slot, that DFlash2's selector rescores
    convolution_taps: int = 0
    convolution_groups: int = 0

    @property
    def state_width(self) -> int:
        return (len(self.taps) + self.reads_last_state) * self.block.hidden


class BlockWeights(NamedTuple):
    """The tensors are `block.N.` and a Llama's names, `fuse`, `context_norm` and `out_norm`.

    With a rank there are `previous` and `next`, and with candidates `selector`. `embedding` and `lm_head` are optional.
    """

    spec: BlockSpec
    tensors: Tensors
    listed: NDArray[np.int32] | None  # the token of each row of `lm_head`, if that has only some
    stored_as: tuple[str, str]  # a label and a kind


class BlockDrafter(Protocol[CacheT]):
    """One that is loaded on a back end."""

    spec: BlockSpec
    token_bytes: int  # of a cache
    key: str  # what decides a cache's content. Empty if that cannot be stored

    def open(self) -> CacheT: ...

    def fork(self, cache: CacheT, length: int) -> CacheT: ...

    def shortlist(self) -> Shortlist:
        """A new one, for one tenant."""

    def add_context(self, chains: Sequence[Feed[CacheT]], states: Floats) -> None:
        """Adds the model's states to the caches, one for each node. The nodes' tokens are not read."""

    def forward(self, blocks: Sequence[Feed[CacheT]]) -> Floats:
        """The outputs of the scored slots. The caches keep nothing of a block."""

    def score(self, outputs: Floats, shortlists: Sequence[Shortlist]) -> list[Any]:
        """For each slot's output, what `rank` needs. It holds until the shortlist changes."""

    def rank(self, scores: Sequence[Any], previous: list[int], shortlists: Sequence[Shortlist]) -> TopK:
        """Each slot's likeliest tokens, after the token before it."""
