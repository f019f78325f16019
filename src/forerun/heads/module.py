"""A head in PyTorch. csrc/models/head.cpp is the same arithmetic in the native core."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun.checkpoint.tensors import Tensors
from forerun.heads.spec import Intake, Shapes, Spec


class Attention(NamedTuple):
    """Where the rows of a pass lie in their texts."""

    positions: Tensor
    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, queries, keys, values), each [row, head, width]


def _attention_shapes(spec: Spec, layer: int) -> Shapes:
    block, within = spec.block, f"block.{layer}."
    beside = spec.entry is Intake.BESIDE
    queries, keys, inputs = (
        block.attention.heads * block.attention.head_dim,
        block.attention.kv_heads * block.attention.head_dim,
        (1 + beside) * block.hidden,
    )
    matrices = {"q": (queries, inputs), "k": (keys, inputs), "v": (keys, inputs), "o": (block.hidden, queries)}
    shapes: Shapes = {} if beside else {f"{within}input_layernorm.weight": (block.hidden,)}
    return shapes | {f"{within}self_attn.{name}_proj.weight": shape for name, shape in matrices.items()}


class HeadModule(nn.Module):
    """Its layers are a plain Llama's."""

    def __init__(self, spec: Spec, dropout: float = 0) -> None:
        """`dropout` is that of the standardised inputs."""
        super().__init__()
        self.spec, self._dropout, self._shapes = spec, dropout, spec.shapes()
        for layer in range(len(spec.block.layers)):
            self._shapes |= _attention_shapes(spec, layer) | spec.mlp_shapes(layer)
        for name, shape in self._shapes.items():  # PyTorch keeps the dot for itself
            if name.endswith((".mean", ".scale")):
                self.register_buffer(name.replace(".", "/"), torch.zeros(shape))
            else:
                self.register_parameter(name.replace(".", "/"), nn.Parameter(torch.zeros(shape)))
        self.register_buffer("frequencies", torch.tensor(spec.block.attention.rotary.frequencies), persistent=False)

    def __getitem__(self, name: str) -> Tensor:
        weight: Tensor = getattr(self, name.replace(".", "/"))
        return weight

    def weights(self) -> dict[str, Tensor]:
        return {name: self[name] for name in self._shapes}

    @torch.no_grad()
    def load(self, tensors: Tensors) -> None:
        tensors.check_all_used({"embedding.weight", "lm_head.weight", *self._shapes})
        for name, weight in self.weights().items():
            weight.copy_(torch.from_numpy(tensors.finite(name, tuple(weight.shape))))

    def forward(
        self, level: int, states: Tensor, tokens: Tensor, attention: Attention | None = None, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """For the rows that are `kept`, or all: what they carry to their children, and what the LM head takes.

        Each row has a token, and the state before it: the model's at level 0, and else what its parent carried.
        """
        spec, hidden = self.spec, states
        tokens = self.standardised("tokens", tokens, spec.token_width)
        if not level:
            hidden = self.standardised("states", states, spec.state_part)
            hidden = self._linear("fuse", hidden) if spec.fuses else hidden
        if not (level and spec.levels):
            hidden = self._layers(self._take_token(spec.entry, "entry", hidden, tokens), tokens, attention, kept)
        tokens = tokens if kept is None else tokens[kept]
        if level or spec.entry is Intake.NONE:
            hidden = self._take_token(spec.decoder, "decoder", hidden, tokens)
        if spec.levels:
            paired = level and not spec.residual_levels
            mapped = self._linear(f"heads.{level}.linear", torch.cat([hidden, tokens], 1) if paired else hidden)
            output = self._norm(
                f"heads.{level}.norm", hidden + functional.silu(mapped) if spec.residual_levels else mapped
            )
        else:
            output = self._norm("out_norm", hidden)
        carried = output if spec.carries_output else hidden
        if spec.widens:
            output = (self._linear("out", output) + self["out_bias"]) / self["targets.scale"] + self["targets.mean"]
        return carried, output

    def standardised(self, name: str, rows: Tensor, part: int) -> Tensor:
        """In float32: a few channels of a hidden state are far larger than the others, and nearly constant."""
        spec, rows = self.spec, rows.float()
        if part:
            rows = functional.rms_norm(rows.unflatten(1, (-1, part)), (part,), eps=spec.input_epsilon).flatten(1)
        if name in spec.scaled:
            rows = (rows - self[f"{name}.mean"] if spec.centred else rows) * self[f"{name}.scale"]
        return functional.dropout(rows, self._dropout, self.training).to(next(self.parameters()).dtype)

    def _linear(self, name: str, rows: Tensor) -> Tensor:
        return functional.linear(rows, self[f"{name}.weight"])

    def _norm(self, name: str, rows: Tensor) -> Tensor:
        return functional.rms_norm(rows, rows.shape[1:], self[f"{name}.weight"], self.spec.block.epsilon)

    def _take_token(self, intake: Intake, name: str, hidden: Tensor, tokens: Tensor) -> Tensor:
        if intake in (Intake.NONE, Intake.BESIDE):
            return hidden
        if intake is Intake.ADD:
            return hidden + self._linear(f"{name}.mix", tokens)
        normed, groups = self._norm(f"{name}.norm", hidden), self.spec.groups
        if intake is Intake.JOIN:
            return self._linear(f"{name}.mix", torch.cat([tokens, normed], 1))
        if intake is Intake.MLP:
            return hidden + functional.silu(self._linear(f"{name}.mix", torch.cat([normed, tokens], 1)))
        query = self._linear(f"{name}.query", normed).unflatten(1, (groups, -1))
        key, value = self._linear(f"{name}.key_value", tokens).unflatten(1, (2, groups, -1)).unbind(1)
        lengths = query.square().sum(2, keepdim=True).float() * key.square().sum(2, keepdim=True)
        cosine: Tensor = (query * key).sum(2, keepdim=True) * (lengths + 1e-12).rsqrt()
        added: Tensor = cosine.to(value.dtype) * value
        return hidden + added.flatten(1)

    def _layers(self, hidden: Tensor, tokens: Tensor, attention: Attention | None, kept: Tensor | None) -> Tensor:
        """In the last layer, only the rows that are kept go on past their keys and values."""
        spec, count = self.spec, len(self.spec.block.layers) or self.spec.mlps
        if kept is not None and not spec.attends:
            hidden = hidden[kept]
        for layer in range(count):
            within = f"block.{layer}."
            if attention and spec.attends:
                if spec.entry is Intake.BESIDE:
                    normed = self._norm("entry.norm", hidden)
                    inputs, hidden = torch.cat([tokens, normed], 1), normed if spec.normed_residual else hidden
                else:
                    inputs = self._norm(f"{within}input_layernorm", hidden)
                attended = self._attend(layer, inputs, attention)
                if kept is not None and layer + 1 == count:
                    hidden, attended = hidden.index_select(0, kept), attended.index_select(0, kept)
                hidden = hidden + self._linear(f"{within}self_attn.o_proj", attended)
            normed = self._norm(f"{within}post_attention_layernorm", hidden)
            gate, up = (self._linear(f"{within}mlp.{name}_proj", normed) for name in ("gate", "up"))
            hidden = hidden + self._linear(f"{within}mlp.down_proj", functional.silu(gate) * up)
        return hidden

    def _attend(self, layer: int, inputs: Tensor, attention: Attention) -> Tensor:
        block, angles = self.spec.block, (attention.positions[:, None] * self["frequencies"])[:, None]
        cosines, sines = angles.cos() * block.attention.rotary.gain, angles.sin() * block.attention.rotary.gain

        def rotated(heads: Tensor) -> Tensor:
            x, y = heads.chunk(2, 2)
            return torch.cat([x * cosines - y * sines, y * cosines + x * sines], 2).to(heads.dtype)

        names = (f"block.{layer}.self_attn.{name}_proj" for name in "qkv")
        queries, keys, values = (
            self._linear(name, inputs).unflatten(1, (-1, block.attention.head_dim)) for name in names
        )
        return attention.attend(layer, rotated(queries), rotated(keys), values).flatten(1)
