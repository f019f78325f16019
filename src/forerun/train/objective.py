"""Heads together with the model's frozen LM head: how they start, what they lose, and how often they are right."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from forerun.heads.design import Design
from forerun.heads.module import Attention, HeadModule
from forerun.heads.spec import trained_spec
from forerun.models.checkpoint import Checkpoint
from forerun.train.batches import Batch, Group, groups
from forerun.train.features import Examples, Shard, Use
from forerun.train.plan import RECIPES

_FAINTEST_TARGET = 0.02
_FITTED_ROWS = 8192
# Of a matrix's random start, in units that keep a row's size. The others start at zero, and so pass the state through.
_SPREADS = {"fuse": 0.5, "out": 0.1} | {f"{name}_proj": 1.0 for name in ("q", "k", "v", "gate", "up")}


def token_frequencies(shards: Sequence[Shard], vocabulary: int) -> Tensor:
    """The share of the model's probability that each token got. Unseen tokens rank by id, as merges are learned."""
    mass = 0.5 / (1 + np.arange(vocabulary) / 1000)
    for shard in shards:
        tokens, probabilities = (shard.column(name).ravel() for name in ("top_tokens", "top_probabilities"))
        mass += np.bincount(tokens.astype(np.intp), probabilities.astype(np.float64), vocabulary)
    return torch.from_numpy(mass / mass.sum()).float()


def with_earlier(frequencies: Tensor, vocabulary: NDArray[np.int32]) -> Tensor:
    """Half and half with the vocabulary of earlier heads, whose order stands for its frequencies by Zipf's law."""
    zipf = 1 / (torch.arange(len(vocabulary)) + 10.0)
    return frequencies.index_add(0, torch.from_numpy(vocabulary).long(), zipf / zipf.sum()) / 2


class Objective(nn.Module):
    lm_head: Tensor
    final_norm: Tensor
    vocabulary: Tensor
    sampled: Tensor

    def __init__(self, checkpoint: Checkpoint, design: Design, frequencies: Tensor, size: int) -> None:
        """The heads will draft among the `size` most frequent tokens."""
        super().__init__()
        self.design, self.recipe, self._checkpoint = design, RECIPES[design.architecture], checkpoint
        self.head = HeadModule(trained_spec(design, checkpoint.config), self.recipe.dropout)
        vocabulary = frequencies.argsort(descending=True, stable=True)[:size]
        sampled = torch.zeros_like(frequencies).index_copy(0, vocabulary, frequencies[vocabulary].sqrt())
        buffers = {
            "lm_head": self._tensor(f"{checkpoint.head_name}.weight"),
            "final_norm": self._tensor("model.norm.weight") * checkpoint.config.logit_scale,
            "vocabulary": vocabulary,
            "sampled": (sampled / sampled.sum() * self.recipe.sampled_tokens).clamp(max=1),  # chances to join a softmax
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def _tensor(self, name: str) -> Tensor:
        return torch.from_numpy(self._checkpoint.tensors.floats(name))

    @torch.no_grad()
    def start_afresh(self, shards: Sequence[Shard]) -> None:
        """Heads of the model's width start by repeating its logits."""
        spec = self.head.spec
        for name, weight in self.head.weights().items():
            part = name.removesuffix(".weight").rpartition(".")[2]
            if part.endswith("norm"):
                weight[:] = self.final_norm if name.startswith("heads.") else 1
            elif spread := _SPREADS.get(part, 0.5 * (name == "entry.mix.weight")):
                weight.normal_(0, spread * weight.shape[1] ** -0.5)
            elif part in ("query", "key_value"):
                weight[: spec.model_width].normal_(0, 0.1 * spec.model_width**-0.5).diagonal().add_(1)
            elif part == "linear" and not spec.residual_levels:
                weight.diagonal().add_(1)
        if spec.centred:
            self._fit_scales(shards[:: -(-len(shards) // 8)])

    def _fit_scales(self, shards: Sequence[Shard]) -> None:
        head, parts = self.head, []
        for nodes in (shard.nodes() for shard in shards):
            stride = 1 + len(nodes.tokens) * len(shards) // _FITTED_ROWS
            parts.append(nodes.where((nodes.uses == Use.ANSWER) & (np.arange(len(nodes.tokens)) % stride == 0)))
        nodes, width = Examples.joined(parts), head.spec.model_width
        states = torch.from_numpy(nodes.states).float()
        tokens = functional.rms_norm(self.lm_head[torch.from_numpy(nodes.tokens).long()], (width,), eps=1e-12)
        samples = {
            "states": states[:, -head.spec.state_width :],
            "tokens": tokens,
            "targets": states[:, -width:] * self.final_norm,
        }
        for name, rows in samples.items():
            variance = rows.var(0, correction=0)
            deviation = (variance.mean() if name == "targets" else variance).sqrt()
            head[f"{name}.mean"][:] = rows.mean(0).half()  # rounded as they will be stored
            head[f"{name}.scale"][:] = (1 / (deviation + 0.02 * deviation.mean() + 1e-3)).half()

    @torch.no_grad()
    def copy_last_layer(self, scale: float) -> None:
        """The paper's start for the Augmenting Block. `scale` is the RMS of the model's states."""
        for name, weight in self.head.weights().items():
            if name.startswith("block."):
                weight[:] = self._tensor(
                    f"model.layers.{len(self._checkpoint.config.layers) - 1}.{name.split('.', 2)[2]}"
                )
                weight.div_(scale if "o_proj" in name or "down_proj" in name else 1)  # its input has shrunk by as much

    def tokens_in(self, shard: Shard) -> int:
        """How many it learns from."""
        return shard.train_tokens if self.recipe.learns_prompts else shard.answer_tokens

    def groups(self, shards: Sequence[Shard], tokens: int, epoch: int | None) -> Iterator[Group]:
        """Without an epoch they are for measuring, and only of answers."""
        use = Use.PROMPT if self.recipe.learns_prompts and epoch is not None else Use.ANSWER
        return groups(shards, self.head.spec, self.design.depth, use, tokens, epoch)

    def outputs(self, batch: Batch, counts: Sequence[int]) -> list[Tensor]:
        """Each level goes on from the heads' own output, as in decoding, for so many of the chains."""
        attention = None
        if batch.lengths:
            positions = torch.cat([torch.arange(length) for length in batch.lengths]).to(batch.tokens.device)
            attention = Attention(positions, batch.attend)
        carried, output = self.head(0, batch.states, self.lm_head[batch.tokens], attention, batch.roots)
        outputs = [output]
        for level, count in enumerate(counts[1:], 1):
            carried, output = self.head(level, carried[:count], self.lm_head[batch.chain_tokens[level, :count]])
            outputs.append(output)
        return outputs

    def forward(self, batch: Batch) -> Tensor:
        """The loss. A level is reached less often than the one before, and so gets fewer of the chains."""
        counts = [max(1, int(len(batch.roots) * self.recipe.level_share**level)) for level in range(self.design.depth)]
        outputs = torch.cat(self.outputs(batch, counts))
        present, states, top_tokens, top_probabilities = (
            torch.cat([level[:count] for level, count in zip(column, counts, strict=True)]) for column in batch[-4:]
        )
        losses = self._cross_entropy(outputs, top_tokens.long(), top_probabilities.float())
        if weight := self.recipe.state_weight:  # the model's own state says far more than its likeliest tokens do
            scale = self.head["targets.scale"] if self.head.spec.widens else self.final_norm.square().mean().rsqrt()
            errors = functional.smooth_l1_loss(outputs * scale, states * self.final_norm * scale, reduction="none")
            losses = losses + weight * errors.mean(1)
        return (losses * present).sum() / len(batch.roots)

    def _cross_entropy(self, outputs: Tensor, top_tokens: Tensor, top_probabilities: Tensor) -> Tensor:
        """Of each row, against the model's own distribution.

        The whole vocabulary would cost more than the rest of the step. So a softmax takes the batch's targets
        and a sample of other tokens, each counted as often as it takes to make up for those left out.
        """
        targets = top_probabilities * (top_probabilities >= _FAINTEST_TARGET)
        chances = self.sampled.index_fill(0, top_tokens[targets > 0], 1)
        taken = torch.rand_like(chances) < chances
        logits = functional.linear(outputs, self.lm_head[taken]) - chances[taken].log()
        columns = (taken.cumsum(0) - 1).clamp(min=0)[top_tokens]
        targets = targets / targets.sum(1, keepdim=True).clamp(min=_FAINTEST_TARGET)
        return -(logits.float().log_softmax(1).gather(1, columns) * targets).sum(1)

    @torch.no_grad()
    def hits(self, batch: Batch) -> Tensor:
        """For each level: how often the model's likeliest token was its first choice, and among five; of how many."""
        counts, outputs = [], self.outputs(batch, [len(batch.roots)] * self.design.depth)
        for output, asked, top in zip(outputs, batch.present, batch.top_tokens, strict=True):
            logits = functional.linear(output[asked], self.lm_head[self.vocabulary])
            right = self.vocabulary[logits.topk(min(5, len(self.vocabulary))).indices] == top[asked, :1]
            counts.append(torch.stack([right[:, 0].sum(), right.sum(), asked.sum()]))
        return torch.stack(counts)
