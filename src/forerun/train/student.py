"""The heads together with the model's frozen LM head: how they start, what they lose, and how often they are right."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.heads.design import Design
from forerun.heads.network import HeadsNetwork, unit_rms
from forerun.models.checkpoint import Checkpoint
from forerun.train.batches import Batch
from forerun.train.features import Shard

_HEAD_DECAY = 0.7  # of the loss, from one head to the next
_STATE_WEIGHT = 10  # of Clover-2's pull towards the model's own hidden state
_FAINTEST_TARGET = 0.02
_SAMPLED_TOKENS = 768


def token_frequencies(shards: Sequence[Shard], vocabulary: int) -> Tensor:
    """The share of the model's probability that each token got. Unseen tokens rank by id, as merges are learned."""
    mass = 0.5 / (1 + np.arange(vocabulary) / 1000)
    for shard in shards:
        tokens, probabilities = (shard.column(name).ravel() for name in ("top_tokens", "top_probabilities"))
        mass += np.bincount(tokens.astype(np.intp), probabilities.astype(np.float64), vocabulary)
    return torch.from_numpy(mass / mass.sum()).float()


def _tensor(checkpoint: Checkpoint, name: str) -> Tensor:
    return torch.from_numpy(checkpoint.tensors.floats(name))


class Student(nn.Module):
    lm_head: Tensor
    final_norm: Tensor
    vocabulary: Tensor
    sampled: Tensor

    def __init__(self, checkpoint: Checkpoint, design: Design, frequencies: Tensor, size: int) -> None:
        """The heads will draft among the `size` most frequent tokens."""
        super().__init__()
        vocabulary = frequencies.argsort(descending=True, stable=True)[:size]
        sampled = torch.zeros_like(frequencies).index_copy(0, vocabulary, frequencies[vocabulary].sqrt())
        buffers = {
            "lm_head": _tensor(checkpoint, f"{checkpoint.head_name}.weight"),
            "final_norm": _tensor(checkpoint, "model.norm.weight") * checkpoint.config.logit_scale,
            "vocabulary": vocabulary,
            "sampled": (sampled / sampled.sum() * _SAMPLED_TOKENS).clamp(max=1),  # the chance of joining a softmax
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)
        self.network = HeadsNetwork(checkpoint.config, design)
        self._start_as_the_model(checkpoint.config.hidden)

    @torch.no_grad()
    def _start_as_the_model(self, hidden: int) -> None:
        """Every part starts by passing the state through, so that each head repeats the model's own logits."""
        for name, weight in self.network.named_parameters():
            part, *_, kind, _ = name.split(".")
            if kind.endswith("norm"):
                weight[:] = self.final_norm if part == "heads" else 1
            elif kind in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                weight.normal_(0, hidden**-0.5)
            else:
                weight.zero_()
                if kind in ("query", "key_value"):
                    weight[:hidden].normal_(0, 0.1 * hidden**-0.5).diagonal().add_(1)
                elif kind == "linear" and self.network.design.early_merge:
                    weight.diagonal().add_(1)

    @torch.no_grad()
    def copy_last_layer(self, checkpoint: Checkpoint, scale: float) -> None:
        """The paper's start for the Augmenting Block. `scale` is the RMS of the model's states."""
        for name, weight in self.network.block.named_parameters():
            weight[:] = _tensor(checkpoint, f"model.layers.{checkpoint.config.layers - 1}.{name.partition('.')[2]}")
            if "o_proj" in name or "down_proj" in name:
                weight.div_(scale)  # its input has shrunk by as much

    def outputs(self, batch: Batch) -> Tensor:
        embedded = unit_rms(self.lm_head[batch.tokens])
        outputs: Tensor = self.network(batch.states, embedded, batch.positions, batch.attend, batch.roots)
        return outputs

    def forward(self, batch: Batch) -> Tensor:
        """The loss: cross-entropy against the model's own distribution, each head's weighing less than the last."""
        design, outputs = self.network.design, self.outputs(batch)
        rows, valid = batch.targets(design.depth)
        weights = valid * _HEAD_DECAY ** torch.arange(design.depth, device=valid.device)[:, None]

        # The whole vocabulary would cost more than the rest of the step. So a softmax takes the batch's targets
        # and a sample of other tokens, each counted as often as it takes to make up for those left out.
        targets = batch.top_probabilities * (batch.top_probabilities >= _FAINTEST_TARGET)
        chances = self.sampled.index_fill(0, batch.top_tokens[targets > 0], 1)
        taken = torch.rand_like(chances) < chances
        logits = functional.linear(outputs.flatten(0, 1), self.lm_head[taken]) - chances[taken].log()
        columns = (taken.cumsum(0) - 1).clamp(min=0)[batch.top_tokens]
        targets = targets / targets.sum(1, keepdim=True).clamp(min=_FAINTEST_TARGET)
        likelihoods = logits.float().log_softmax(1).gather(1, columns[rows].flatten(0, 1)).view(*rows.shape, -1)
        losses = -(likelihoods * targets[rows]).sum(2)
        if design.early_merge:
            size = self.final_norm.square().mean().sqrt()
            wanted = (batch.states * (self.final_norm / size))[rows]
            losses = losses + _STATE_WEIGHT * functional.smooth_l1_loss(outputs / size, wanted, reduction="none").mean(
                2
            )
        return (losses * weights).sum() / len(batch.roots)

    @torch.no_grad()
    def hits(self, batch: Batch) -> Tensor:
        """For each head, in answers: how often the model's likeliest token was its first choice, how often among its
        first five, and how often it was asked."""
        rows, valid = batch.targets(self.network.design.depth)
        draft_head, counts = self.lm_head[self.vocabulary], []
        for outputs, targets, asked in zip(self.outputs(batch), rows, valid & batch.in_answer, strict=True):
            logits = functional.linear(outputs[asked], draft_head)
            drafted = self.vocabulary[logits.topk(min(5, len(draft_head))).indices]
            right = drafted == batch.top_tokens[targets[asked], :1]
            counts.append(torch.stack([right[:, 0].sum(), right.sum(), asked.sum()]))
        return torch.stack(counts)
