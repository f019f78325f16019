"""The heads in PyTorch. csrc/models/heads.cpp is the same arithmetic in the native core.

A state is the model's last hidden state before its final norm, and a token is its row of the LM head.
Both are brought to unit RMS: the state is otherwise hundreds of times longer, and drowns the token.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.heads.design import Design, decoder_groups
from forerun.models.config import ModelConfig

# (layer, queries, keys, values) -> what the queries attend to. Each is [row, head, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_TINY = 1e-12


def unit_rms(rows: Tensor) -> Tensor:
    return functional.rms_norm(rows, rows.shape[-1:], eps=_TINY)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class AttentionDecoder(nn.Module):
    """Adds the token's value to the state, as far as the state's query and the token's key agree."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.hidden, config.epsilon)
        self.query = _linear(config.hidden, config.hidden)
        self.key_value = _linear(config.hidden, 2 * config.hidden)
        self._groups = decoder_groups(config.hidden, config.heads)

    def read(self, embedded: Tensor) -> Tensor:
        """The part of the work that depends on the token alone."""
        return functional.linear(embedded, self.key_value.weight)

    def forward(self, states: Tensor, read: Tensor) -> Tensor:
        query = self.query(self.norm(states)).unflatten(1, (self._groups, -1))
        key, value = read.unflatten(1, (2, self._groups, -1)).unbind(1)
        lengths = query.square().sum(2, keepdim=True).float() * key.square().sum(2, keepdim=True)
        cosine: Tensor = (query * key).sum(2, keepdim=True) * (lengths + _TINY).rsqrt()
        return states + (cosine.to(value.dtype) * value).flatten(1)


class MlpDecoder(nn.Module):
    """What takes the Attention Decoder's place in the paper's ablation."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(config.hidden, config.epsilon)
        self.mix = _linear(2 * config.hidden, config.hidden)

    def read(self, embedded: Tensor) -> Tensor:
        return embedded

    def forward(self, states: Tensor, read: Tensor) -> Tensor:
        return states + functional.silu(self.mix(torch.cat([self.norm(states), read], 1)))


class BlockLayer(nn.Module):
    """A decoder layer of the model's shape, with its tensors' names."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden, config.intermediate
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.input_layernorm = nn.RMSNorm(hidden, config.epsilon)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.epsilon)
        shapes = {"q": (hidden, queries), "k": (hidden, keys), "v": (hidden, keys), "o": (queries, hidden)}
        self.self_attn = nn.ModuleDict({f"{name}_proj": _linear(*shape) for name, shape in shapes.items()})
        shapes = {"gate": (hidden, inner), "up": (hidden, inner), "down": (inner, hidden)}
        self.mlp = nn.ModuleDict({f"{name}_proj": _linear(*shape) for name, shape in shapes.items()})
        self._head_dim = config.head_dim

    def project(self, states: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def rotated(heads: Tensor) -> Tensor:
            x, y = heads.chunk(2, 2)
            return torch.cat([x * cosines - y * sines, y * cosines + x * sines], 2).to(heads.dtype)

        normed = self.input_layernorm(states)
        q, k, v = (self.self_attn[f"{name}_proj"](normed).unflatten(1, (-1, self._head_dim)) for name in "qkv")
        return rotated(q), rotated(k), v

    def finish(self, states: Tensor, attended: Tensor) -> Tensor:
        states = states + self.self_attn["o_proj"](attended.flatten(1))
        normed, mlp = self.post_attention_layernorm(states), self.mlp
        added: Tensor = mlp["down_proj"](functional.silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))
        return states + added


class Head(nn.Module):
    def __init__(self, config: ModelConfig, design: Design, level: int) -> None:
        super().__init__()
        self.linear = _linear(design.head_inputs(level, config.hidden), config.hidden)
        self.norm = nn.RMSNorm(config.hidden, config.epsilon)
        self._residual = not design.early_merge

    def forward(self, states: Tensor, embedded: Tensor) -> Tensor:
        """What the LM head turns into logits."""
        mapped = self.linear(torch.cat([states, embedded], 1) if self.linear.in_features > states.shape[1] else states)
        output: Tensor = self.norm(states + functional.silu(mapped) if self._residual else mapped)
        return output


class HeadsNetwork(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig, design: Design) -> None:
        super().__init__()
        self.design = design
        self.entry = AttentionDecoder(config) if design.early_merge else None
        self.block = nn.ModuleList(BlockLayer(config) for _ in range(design.block_layers))
        self.decoder = (AttentionDecoder if design.attentive else MlpDecoder)(config) if design.regressive else None
        self.heads = nn.ModuleList(Head(config, design, level) for level in range(design.depth))
        self.register_buffer("frequencies", torch.tensor(config.block(0).rotary.frequencies), persistent=False)

    def augment(self, states: Tensor, embedded: Tensor, positions: Tensor, attend: Attend, rows: Tensor) -> Tensor:
        """The Augmenting Block's output at `rows`. `embedded` holds the token that follows each state."""
        if self.entry:
            states = self.entry(states, self.entry.read(embedded))
        angles = (positions[:, None] * self.frequencies)[:, None]
        for index, layer in enumerate(self.block):
            assert isinstance(layer, BlockLayer)
            attended = attend(index, *layer.project(states, angles.cos(), angles.sin()))
            if index + 1 == len(self.block):
                return layer.finish(states.index_select(0, rows), attended.index_select(0, rows))
            states = layer.finish(states, attended)
        return states.index_select(0, rows)

    def forward(self, states: Tensor, embedded: Tensor, positions: Tensor, attend: Attend, rows: Tensor) -> Tensor:
        """Each head's output at `rows` of a text, with the text's own tokens as the draft tokens: [head, row, width].

        Row t holds the state at position t and the token at t + 1. Head 1 predicts the token at t + 2 from them.
        Head i also gets the token of row t + i - 1, and predicts the model's distribution at row t + i.
        """
        carried, outputs = self.augment(states, embedded, positions, attend, rows), []
        read = self.read(embedded)
        for level in range(len(self.heads)):
            ahead = (rows + level).clamp(max=len(states) - 1)
            carried, output = self.step(level, carried, embedded[ahead], read.index_select(0, ahead))
            outputs.append(output)
        return torch.stack(outputs)

    def read(self, embedded: Tensor) -> Tensor:
        return self.decoder.read(embedded) if self.decoder else embedded

    def step(self, level: int, carried: Tensor, embedded: Tensor, read: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a token in, and returns the state for the next head and the output of this one."""
        if self.decoder and (level or not self.entry):
            carried = self.decoder(carried, read)
        return carried, self.heads[level](carried, embedded)
