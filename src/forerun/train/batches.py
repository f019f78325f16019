"""Features in batches. Only a few shards are in memory at a time."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun.heads.spec import Spec
from forerun.train.features import Examples, Shard, Use

_MIXED_BYTES = 400e6  # of the shards that are in memory, and shuffled, together

_Rows = NDArray[np.intp]


class Batch(NamedTuple):
    """Chains of draft tokens. Each starts from a state, and goes on over the nodes that followed."""

    lengths: list[int]  # of its texts, if it has whole ones. Else each row is a chain's start
    states: Tensor  # [row, channel], before the row's token
    tokens: Tensor
    roots: Tensor  # [chain]: the row where it starts
    chain_tokens: Tensor  # this and the others are [level, chain, ...]
    present: Tensor
    last_states: Tensor
    top_tokens: Tensor
    top_probabilities: Tensor

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Each row sees its own text, up to itself."""
        parts = zip(
            *(rows.transpose(0, 1)[None].split(self.lengths, 2) for rows in (queries, keys, values)), strict=True
        )
        seen = [functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in parts]
        return torch.cat([rows[0].transpose(0, 1) for rows in seen])


class Group(NamedTuple):
    """A batch that is not made yet, so that a resumed run can skip it quickly."""

    tokens: int
    on: Callable[[torch.device], Batch]


def groups(
    shards: Sequence[Shard], spec: Spec, depth: int, least_use: Use, tokens: int, epoch: int | None
) -> Iterator[Group]:
    """Of about so many chains. An epoch has the same shuffled order each time. Without one, nothing is shuffled."""
    order = list(shards) if epoch is None else random.Random(epoch).sample(list(shards), len(shards))
    shuffled = np.array if epoch is None else np.random.default_rng(epoch).permutation
    while order:
        mixed = [order.pop(0).nodes()]
        while order and sum(nodes.states.nbytes for nodes in mixed) < _MIXED_BYTES:
            mixed.append(order.pop(0).nodes())
        nodes = Examples.joined(mixed)
        del mixed
        has_parent = nodes.parents >= 0
        following = np.full(len(has_parent) + 1, -1)  # the last is what follows none
        following[nodes.parents[has_parent & nodes.accepted]] = np.flatnonzero(has_parent & nodes.accepted)
        wanted = has_parent & (nodes.uses >= least_use) & (nodes.accepted | (epoch is not None))
        batch = partial(_batch, nodes, following, spec, depth)
        if spec.levels:  # Clover attends over its text. Medusa and the ablations get the same batches, to compare
            starts = shuffled(np.flatnonzero(~has_parent & nodes.accepted))
            for texts in _whole_texts(starts, following, wanted, tokens):
                roots = shuffled(np.flatnonzero(wanted[rows := np.concatenate(texts)]))
                yield Group(len(roots), partial(batch, list(map(len, texts)), rows, roots))
        elif len(firsts := shuffled(np.flatnonzero(wanted))):
            for rows in np.array_split(firsts, -(-len(firsts) // tokens)):
                yield Group(len(rows), partial(batch, [], rows, np.arange(len(rows))))


def _whole_texts(starts: _Rows, following: _Rows, wanted: NDArray[np.bool_], tokens: int) -> Iterator[list[_Rows]]:
    texts, total = list[_Rows](), 0
    for node in starts.tolist():
        rows = []
        while (node := following[node]) >= 0:
            rows.append(node)
        if count := int(wanted[rows].sum()):
            texts, total = [*texts, np.array(rows)], total + count
        if total + count / 2 >= tokens:
            yield texts
            texts, total = [], 0
    if texts:
        yield texts


def _batch(
    nodes: Examples,
    following: _Rows,
    spec: Spec,
    depth: int,
    lengths: list[int],
    rows: _Rows,
    roots: _Rows,
    device: torch.device,
) -> Batch:
    levels = [rows[roots]]
    while len(levels) < depth:
        levels.append(following[levels[-1]])
    chains, states = np.stack(levels), nodes.states
    of_rows = states[nodes.parents[rows], -spec.state_width :], nodes.tokens[rows], roots
    of_chains = nodes.tokens[chains], chains >= 0, states[chains, -spec.model_width :]
    columns = *of_rows, *of_chains, nodes.top_tokens[chains], nodes.top_probabilities[chains]
    return Batch(lengths, *(torch.from_numpy(column).to(device) for column in columns))
