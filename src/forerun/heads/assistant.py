"""Gemma 4's assistant: a few narrow layers that have only queries, and read the model's own KV cache.

Its input is a projection of a token's embedding and the state before it. Its output is projected back, as the state
for the next level. Every level stands at the root's position, so it has no cache and never reads the prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import CacheT, Feed, TopK
from forerun.core.sampling import Floats
from forerun.heads.vocabulary import Shortlist
from forerun.models.config import ModelConfig


class Clusters(NamedTuple):
    """Only the tokens of the clusters that score best are ranked."""

    tokens: NDArray[np.int32]  # [cluster, member], which is also the order of the rows of `lm_head`
    used: int


class AssistantWeights(NamedTuple):
    """The tensors are `block.N.` and a Llama's names, `entry`, `exit`, `out_norm`, `lm_head`, and any `centroids`."""

    block: ModelConfig
    tensors: Tensors
    clusters: Clusters | None
    stored_as: tuple[str, str]  # a label and a kind


class Assistant(Protocol[CacheT]):
    """One that is loaded on a back end."""

    def shortlist(self) -> Shortlist:
        """A new one, for one tenant."""

    def first_states(self, states: Floats) -> Floats:
        """From the outputs of the model's last layer."""

    def forward(
        self, feeds: Sequence[Feed[CacheT]], states: Floats, shortlists: Sequence[Shortlist]
    ) -> tuple[TopK, Floats]:
        """As a Head's. The caches are the model's, and are only read. The nodes' parents make no difference."""
