"""Which of a checkpoint's tensors make up each matrix of the native model, and how they are packed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL, Format
from forerun.checkpoint.config import ModelConfig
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


def plan_part(tensors: Tensors, outputs: dict[str, int], inputs: int, quant: str, norm: str | None = None) -> Part:
    """Checks each tensor's shape and type. Names are given without their ending, ".weight"."""
    sources = {f"{name}.weight": rows for name, rows in outputs.items()}
    stored = {tensors.dtype(name, (rows, inputs)) for name, rows in sources.items()}
    if norm:
        norm = f"{norm}.weight"
        tensors.dtype(norm, (inputs,))
    if quant != "none":
        return Part(sources, inputs, Format[quant], norm)
    return Part(sources, inputs, _STORED_FORMATS[stored.pop()] if len(stored) == 1 else Format.f32, norm)


def plan_layers(config: ModelConfig, tensors: Tensors, prefix: str, layers: int, quant: str) -> dict[str, Part]:
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    layout = {
        "qkv": ({"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}, hidden),
        "out": ({"self_attn.o_proj": hidden}, queries),
        "gate_up": ({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden),
        "down": ({"mlp.down_proj": hidden}, inner),
    }
    norms = {"qkv": "input_layernorm", "gate_up": "post_attention_layernorm"}
    parts = {}
    for layer, (name, (outputs, inputs)) in product(range(layers), layout.items()):
        within = f"{prefix}.{layer}."
        norm = within + norms[name] if name in norms else None
        part = plan_part(tensors, {within + source: rows for source, rows in outputs.items()}, inputs, quant, norm)
        parts[f"{layer}.{name}"] = replace(part, in_turn=name == "gate_up", balanced=quant != "none" and bool(norm))
    return parts


def plan_parts(checkpoint: Checkpoint, quant: str) -> dict[str, Part]:
    """The model's parts, in the order that a pass reads them."""
    config, tensors = checkpoint.config, checkpoint.tensors

    def outer(name: str, norm: str | None = None) -> Part:
        # The embedding and the head stay at 8 bits: their errors go straight into the logits.
        return plan_part(tensors, {name: config.vocabulary}, config.hidden, "q8" if quant == "q4" else quant, norm)

    parts = {} if config.tied_head else {"embedding": outer("model.embed_tokens")}
    parts |= plan_layers(config, tensors, "model.layers", config.layers, quant)
    parts["head"] = outer(checkpoint.head_name, "model.norm")
    tensors.check_all_used({name for part in parts.values() for name in (*part.sources, part.norm) if name})
    return parts


class PackedParts:
    """Parts, each with the bytes that its `pack` gave."""

    def __init__(self, parts: Mapping[str, Part], packed: Mapping[str, NDArray[np.uint8]]) -> None:
        self._parts, self._packed = parts, packed

    def gains(self, name: str) -> Floats:
        return self._packed[name][self._parts[name].matrix_bytes :].view(np.float32)

    def matrix(self, name: str) -> _native.PackedMatrix:
        part = self._parts[name]
        return _native.PackedMatrix(self._packed[name][: part.matrix_bytes], part.format, part.outputs, part.inputs)

    def layers(self, config: ModelConfig, count: int, *, half_cache: bool) -> _native.Layers:
        return _native.Layers(
            hidden=config.hidden,
            heads=config.heads,
            kv_heads=config.kv_heads,
            context=config.context,
            epsilon=config.epsilon,
            frequencies=np.array(config.rotary_frequencies, np.float32),
            layers=[
                (
                    self.gains(f"{layer}.qkv"),
                    self.matrix(f"{layer}.qkv"),
                    self.matrix(f"{layer}.out"),
                    self.gains(f"{layer}.gate_up"),
                    self.matrix(f"{layer}.gate_up"),
                    self.matrix(f"{layer}.down"),
                )
                for layer in range(count)
            ],
            half_cache=half_cache,
        )
