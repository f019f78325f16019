"""Trained heads on the PyTorch back end."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from forerun._native import RANKS
from forerun.backends.pytorch.cache import GrowingCache
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.heads.files import VOCABULARY, TrainedHeads
from forerun.heads.network import HeadsNetwork, unit_rms
from forerun.models.config import ModelConfig


class TorchHeads:
    def __init__(
        self, heads: TrainedHeads, vocabulary: NDArray[np.int32], config: ModelConfig, lm_head: Tensor
    ) -> None:
        self.depth, self._vocabulary, self._lm_head = heads.design.depth, vocabulary, lm_head
        self._network = network = HeadsNetwork(config, heads.design).requires_grad_(False)
        heads.tensors.check_all_used({VOCABULARY, *network.state_dict()})
        for name, weight in network.named_parameters():
            heads.tensors.dtype(name, tuple(weight.shape))
            weight.data = torch.from_numpy(heads.tensors.floats(name)).to(lm_head)
        network.to(lm_head.device)
        self._draft_head = lm_head[self._tensor(vocabulary.tolist())]
        self._carried, self._level = lm_head[:0], 0  # the last level's states, and its number

    def open(self) -> GrowingCache:
        return GrowingCache()

    def fork(self, cache: GrowingCache, length: int) -> GrowingCache:
        return cache.fork(length)

    def start(self, runs: Sequence[Feed[GrowingCache]], states: Floats) -> TopK:
        lengths = [len(run.tokens) for run in runs]

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            seen = []
            q, k, v = (rows.transpose(0, 1).split(lengths, 1) for rows in (queries, keys, values))
            for index, run in enumerate(runs):
                keys, values = run.cache.store(layer, k[index], v[index])
                mask = keys.new_ones(lengths[index], keys.shape[1], dtype=torch.bool).tril(run.cache.length)
                seen.append(functional.scaled_dot_product_attention(q[index], keys, values, mask, enable_gqa=True))
            return torch.cat(seen, 1).transpose(0, 1)

        embedded = self._embed([token for run in runs for token in run.tokens])
        positions = self._tensor([run.cache.length + depth for run in runs for depth in range(len(run.tokens))])
        rows = self._tensor(
            [row for run, end in zip(runs, np.cumsum(lengths), strict=True) for row in range(end - run.n_logits, end)]
        )
        inputs = unit_rms(torch.from_numpy(states).to(self._lm_head.device)).to(self._lm_head.dtype)
        self._carried, self._level = self._network.augment(inputs, embedded, positions, attend, rows), 0
        for run in runs:
            run.cache.commit(range(len(run.tokens)))
        return self._run_head(embedded[rows])

    def descend(self, parents: list[int], tokens: list[int]) -> TopK:
        self._carried, self._level = self._carried[self._tensor(parents)], self._level + 1
        return self._run_head(self._embed(tokens))

    def _run_head(self, embedded: Tensor) -> TopK:
        self._carried, output = self._network.step(self._level, self._carried, embedded, self._network.read(embedded))
        logits = functional.linear(output, self._draft_head).float()
        # A vocabulary may have fewer tokens than a ranking has places.
        best = functional.pad(logits.softmax(1), (0, max(0, RANKS - logits.shape[1]))).topk(RANKS)
        return TopK(self._vocabulary.take(best.indices.cpu().numpy(), mode="clip"), best.values.cpu().numpy())

    def _embed(self, tokens: list[int]) -> Tensor:
        return unit_rms(self._lm_head[self._tensor(tokens)])

    def _tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long).to(self._lm_head.device, non_blocking=True)
