"""A head on the PyTorch back end, on the model's device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.backends.pytorch.cache import GrowingCache
from forerun.backends.pytorch.device import sent
from forerun.core.protocols import RANKS, Feed, TopK
from forerun.core.sampling import Floats
from forerun.errors import UnsupportedError
from forerun.heads.module import Attention, HeadModule
from forerun.heads.spec import HeadWeights
from forerun.heads.vocabulary import Shortlist, rows_by_shortlist

_RECENT_TOKENS = 768


class TorchHead:
    key = ""

    def __init__(self, head: HeadWeights, model: Any) -> None:
        """`model` is a causal language model of transformers."""
        self.spec = spec = head.spec
        attention = spec.block.attention
        self.token_bytes = 2 * len(spec.block.layers) * attention.kv_heads * attention.head_dim * model.dtype.itemsize
        if spec.attends and 2 * len(attention.rotary.frequencies) < attention.head_dim:
            raise UnsupportedError("heads whose RoPE covers only a part of each key run only on the native back end")
        self._vocabulary, self._lm_head = head.vocabulary, model.get_output_embeddings().weight.detach()
        self._module = module = HeadModule(spec).requires_grad_(False).eval()
        module.load(head.tensors)
        module.to(self._lm_head.device)
        for weight in module.parameters():  # its buffers stay in float32
            weight.data = weight.data.to(self._lm_head.dtype)

        def own(name: str, rows: int) -> Tensor | None:
            if name not in head.tensors.by_name:
                return None
            return torch.from_numpy(head.tensors.finite(name, (rows, spec.block.hidden))).to(self._lm_head)

        shared = model.get_input_embeddings().weight.detach() if spec.embeds else self._lm_head
        embedding, common = own("embedding.weight", spec.block.vocab_size), own("lm_head.weight", len(head.vocabulary))
        self._embedding = shared if embedding is None else embedding
        self._common = self._lm_head[self._tensor(head.vocabulary)] if common is None else common
        self._room = _RECENT_TOKENS if common is None else 0

    def open(self) -> GrowingCache:
        return GrowingCache()

    def fork(self, cache: GrowingCache, length: int) -> GrowingCache:
        return cache.fork(length)

    def earliest_fork(self, cache: GrowingCache) -> int:
        return 0

    def commit(self, cache: GrowingCache, path: list[int]) -> None:
        cache.commit(path)

    def shortlist(self) -> Shortlist:
        return Shortlist(self._vocabulary, len(self._lm_head), self._room)

    def forward(
        self, level: int, feeds: Sequence[Feed[GrowingCache]], states: Floats, shortlists: Sequence[Shortlist]
    ) -> tuple[TopK, Floats]:
        counts = [len(feed.tokens) - feed.computed for feed in feeds]
        tokens = self._tensor([token for feed in feeds for token in feed.tokens[feed.computed :]])
        ends = zip(feeds, np.cumsum(counts).tolist(), strict=True)
        kept = self._tensor([row for feed, end in ends for row in range(end - feed.n_logits, end)])
        inputs = torch.from_numpy(states).to(self._lm_head.device, self._lm_head.dtype if level else torch.float32)
        attention = self._attention(feeds, counts) if self.spec.attends else None
        carried, outputs = self._module(level, inputs, self._embedding[tokens], attention, kept)

        outputs, top = outputs.to(self._lm_head.dtype), TopK.empty(len(shortlists), RANKS)
        common = functional.linear(outputs, self._common)
        for shortlist, rows in rows_by_shortlist(shortlists).items():
            recent, own = shortlist.recent, self._tensor(rows)
            logits = common[own]
            if len(recent):
                logits = torch.cat([logits, functional.linear(outputs[own], self._lm_head[self._tensor(recent)])], 1)
            # A vocabulary may have fewer tokens than a ranking has places.
            best = functional.pad(logits.float().softmax(1), (0, max(0, RANKS - logits.shape[1]))).topk(RANKS)
            top.tokens[rows] = np.concatenate([self._vocabulary, recent]).take(best.indices.cpu().numpy(), mode="clip")
            top.probabilities[rows] = best.values.cpu().numpy()
        return top, carried.float().cpu().numpy()

    def _attention(self, feeds: Sequence[Feed[GrowingCache]], counts: list[int]) -> Attention:
        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            seen = []
            for feed, *own in zip(
                feeds, *(rows.transpose(0, 1).split(counts, 1) for rows in (queries, keys, values)), strict=True
            ):
                stored = feed.cache.store(layer, own[1], own[2], feed.computed)
                mask = np.pad(feed.ancestry()[feed.computed :], ((0, 0), (feed.cache.length, 0)), constant_values=True)
                visible = torch.from_numpy(mask).to(queries.device)
                seen.append(
                    functional.scaled_dot_product_attention(own[0], stored[0], stored[1], visible, enable_gqa=True)
                )
            return torch.cat(seen, 1).transpose(0, 1)

        positions = [feed.cache.length + depth for feed in feeds for depth in feed.depths()[feed.computed :]]
        return Attention(self._tensor(positions), attend)

    def _tensor(self, numbers: Any) -> Tensor:
        return sent(numbers, self._lm_head.device, torch.long)
