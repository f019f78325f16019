"""Which of a checkpoint's tensors make up each matrix of the native model, and how they are packed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL, Format
from forerun.checkpoint.model import Checkpoint
from forerun.checkpoint.tensors import Tensors
from forerun.core.sampling import Floats
from forerun.errors import ModelError

QUANTS = ("none", "q8", "q4")

_SLAB_WEIGHTS = 1 << 21  # read at a time, which bounds the memory
_STORED_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}


def _relative(sizes: NDArray[np.floating]) -> Floats:
    """In units of their mean, and never near zero."""
    return np.asarray(sizes / (sizes.mean() + 1e-30) + 0.03, np.float32)


@dataclass(frozen=True)
class Part:
    """A matrix, and the gains of the norm before it if there is one."""

    sources: dict[str, int]  # tensor name -> rows
    inputs: int
    format: Format
    norm: str | None = None
    in_turn: bool = False  # the sources alternate by panels, instead of being stacked
    balanced: bool = False

    @property
    def outputs(self) -> int:
        return sum(rows + (-rows % PANEL if self.in_turn else 0) for rows in self.sources.values())

    @property
    def matrix_bytes(self) -> int:
        return _native.packed_bytes(self.format, self.outputs, self.inputs)

    @property
    def size(self) -> int:
        return self.matrix_bytes + (4 * self.inputs if self.norm else 0)

    def pack(self, tensors: Tensors, cpu: _native.Cpu) -> NDArray[np.uint8]:
        """The packed matrix, then the gains."""
        packed = np.zeros(self.size, np.uint8)
        matrix, gains = packed[: self.matrix_bytes], packed[self.matrix_bytes :].view(np.float32)
        if self.norm:
            gains[:] = tensors.rows(self.norm, 0, self.inputs)
        first = 0
        with np.errstate(all="ignore"):  # weights that are not finite are reported below
            balance = self._balance(tensors, gains) if self.balanced else None
            for slab in self._slabs(tensors):
                if not cpu.pack(slab if balance is None else slab / balance, first, self.outputs, self.format, matrix):
                    raise ModelError(f"{' or '.join(self.sources)} holds a weight that is not finite, or far too large")
                first += len(slab)
            if balance is not None:
                gains *= balance
        return packed

    @property
    def _slab_rows(self) -> int:
        return max(1, _SLAB_WEIGHTS // self.inputs // PANEL) * PANEL

    def _balance(self, tensors: Tensors, gains: Floats) -> Floats:
        """A factor for each input to move from the weights to the gains, which leaves the product as it is.

        Rounding hurts most in the few channels whose activations are huge. Training leaves those with
        small weights in the value and up projections, which gives them away without running the model.
        """
        name, rows = list(self.sources.items())[-1]
        squares = np.zeros(self.inputs)
        for start in range(0, rows, self._slab_rows):
            slab = tensors.rows(name, start, min(start + self._slab_rows, rows))
            squares += np.square(slab, out=slab).sum(axis=0)

        return np.sqrt(_relative(np.sqrt(squares)) / np.sqrt(_relative(np.abs(gains))))

    def _slabs(self, tensors: Tensors) -> Iterator[Floats]:
        """The rows in the matrix's order, in whole panels until the last."""
        height = self._slab_rows
        for start in range(0, self.outputs // len(self.sources) if self.in_turn else self.outputs, height):
            pieces, first = [], start
            for name, rows in self.sources.items():
                if first < rows and first + height > 0:
                    pieces.append(tensors.rows(name, max(first, 0), min(first + height, rows)))
                first -= 0 if self.in_turn else rows
            if self.in_turn:
                pieces = [np.pad(piece, ((0, -len(piece) % PANEL), (0, 0))) for piece in pieces]
                yield np.stack([piece.reshape(-1, PANEL, self.inputs) for piece in pieces], 1).reshape(-1, self.inputs)
            else:
                yield np.concatenate(pieces)


def plan_parts(checkpoint: Checkpoint, quant: str) -> dict[str, Part]:
    """The model's parts, in the order that a pass reads them. Checks each tensor's shape and type."""
    config, tensors = checkpoint.config, checkpoint.tensors
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def part(outputs: dict[str, int], inputs: int, norm: str | None = None, layer: int | None = None) -> Part:
        prefix = "" if layer is None else f"model.layers.{layer}."
        sources = {f"{prefix}{name}.weight": rows for name, rows in outputs.items()}
        stored = {tensors.dtype(name, (rows, inputs)) for name, rows in sources.items()}
        if norm:
            norm = f"{prefix}{norm}.weight"
            tensors.dtype(norm, (inputs,))
        if quant == "none":
            kind = _STORED_FORMATS[stored.pop()] if len(stored) == 1 else Format.f32
        else:
            # The embedding and the head stay at 8 bits: their errors go straight into the logits.
            kind = Format.q4 if quant == "q4" and layer is not None else Format.q8
        balanced = quant != "none" and norm is not None and layer is not None
        return Part(sources, inputs, kind, norm, in_turn="mlp.gate_proj" in outputs, balanced=balanced)

    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    parts = {} if config.tied_head else {"embedding": part({"model.embed_tokens": config.vocabulary}, hidden)}
    for layer in range(config.layers):
        parts[f"{layer}.qkv"] = part(qkv, hidden, "input_layernorm", layer)
        parts[f"{layer}.out"] = part({"self_attn.o_proj": hidden}, queries, None, layer)
        parts[f"{layer}.gate_up"] = part(
            {"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden, "post_attention_layernorm", layer
        )
        parts[f"{layer}.down"] = part({"mlp.down_proj": hidden}, inner, None, layer)
    parts["head"] = part(
        {"model.embed_tokens" if config.tied_head else "lm_head": config.vocabulary}, hidden, "model.norm"
    )
    tensors.check_all_used({name for part in parts.values() for name in (*part.sources, part.norm) if name})
    return parts
