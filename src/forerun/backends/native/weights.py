"""Converting a checkpoint to the kernels' layout once, and mapping the result."""

import contextlib
import hashlib
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from forerun import _native, storage
from forerun._native import PANEL, Format, PackedMatrix
from forerun.checkpoint.model import Checkpoint
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError

QUANTS = ("none", "q8", "q4")

_MAGIC = b"forerun weights 1\n"  # a new layout or quantiser takes a new number, and old files are made again
_ALIGNMENT = 4096
_SLAB_WEIGHTS = 1 << 21  # converted at a time, which bounds the memory
_STORED_FORMATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}


@dataclass(frozen=True)
class _Part:
    """One matrix or vector of the file: the rows of some tensors, stacked or taken a panel at a time in turn."""

    sources: dict[str, int]  # tensor name -> rows
    inputs: int  # 0 for a vector
    format: Format
    in_turn: bool = False

    @property
    def outputs(self) -> int:
        return sum(rows + (-rows % PANEL if self.in_turn else 0) for rows in self.sources.values())

    @property
    def size(self) -> int:
        return _native.packed_bytes(self.format, self.outputs, self.inputs) if self.inputs else 4 * self.outputs

    def slabs(self, tensors: Tensors) -> Iterator[NDArray[np.float32]]:
        """The rows in their order in the file, in whole panels until the last."""
        height = max(1, _SLAB_WEIGHTS // self.inputs // PANEL) * PANEL
        for start in range(0, self.outputs // len(self.sources) if self.in_turn else self.outputs, height):
            pieces, first = [], start
            for name, rows in self.sources.items():
                if first < rows and first + height > 0:
                    pieces.append(tensors.rows(name, max(first, 0), min(first + height, rows)))
                first -= 0 if self.in_turn else rows
            if self.in_turn:
                panels = [np.pad(piece, ((0, -len(piece) % PANEL), (0, 0))).reshape(-1, PANEL, self.inputs) for piece in pieces]
                yield np.stack(panels, axis=1).reshape(-1, self.inputs)
            else:
                yield np.concatenate(pieces)


def _plan(checkpoint: Checkpoint, quant: str) -> dict[str, _Part]:
    """The file's parts, in the order that a pass reads them."""
    config, tensors = checkpoint.config, checkpoint.tensors
    hidden, inner = config.hidden, config.intermediate
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def vector(name: str) -> _Part:
        tensors.dtype(f"{name}.weight", (hidden,))
        return _Part({f"{name}.weight": hidden}, 0, Format.f32)

    def matrix(prefix: str, inputs: int, *, sensitive: bool = False, in_turn: bool = False, **outputs: int) -> _Part:
        sources = {f"{prefix}{name}.weight": rows for name, rows in outputs.items()}
        stored = {tensors.dtype(name, (rows, inputs)) for name, rows in sources.items()}
        if quant == "none":
            return _Part(sources, inputs, _STORED_FORMATS[stored.pop()] if len(stored) == 1 else Format.f32, in_turn)
        return _Part(sources, inputs, Format.q4 if quant == "q4" and not sensitive else Format.q8, in_turn)

    parts = {"embedding": matrix("model.", hidden, sensitive=True, embed_tokens=config.vocabulary)}
    for layer in range(config.layers):
        at = f"model.layers.{layer}."
        parts[f"{layer}.attention_norm"] = vector(at + "input_layernorm")
        parts[f"{layer}.mlp_norm"] = vector(at + "post_attention_layernorm")
        parts[f"{layer}.qkv"] = matrix(at + "self_attn.", hidden, q_proj=queries, k_proj=keys, v_proj=keys)
        parts[f"{layer}.out"] = matrix(at + "self_attn.", queries, o_proj=hidden)
        parts[f"{layer}.gate_up"] = matrix(at + "mlp.", hidden, in_turn=True, gate_proj=inner, up_proj=inner)
        parts[f"{layer}.down"] = matrix(at + "mlp.", inner, down_proj=hidden)
    parts["final_norm"] = vector("model.norm")
    if not config.tied_head:
        parts["head"] = matrix("", hidden, sensitive=True, lm_head=config.vocabulary)
    return parts


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, quant: str, cpu: _native.Cpu, progress: bool) -> None:
        self._parts = _plan(checkpoint, quant)
        self._offsets: dict[str, int] = {}
        self._size = _ALIGNMENT
        for name, part in self._parts.items():
            self._offsets[name] = self._size
            self._size += part.size + -part.size % _ALIGNMENT
        tensors = checkpoint.tensors
        self._header = _MAGIC + hashlib.sha256(repr((tensors.revision, self._parts)).encode()).digest()
        self.path = storage.home() / "weights" / f"{Path(checkpoint.files.name).name[:64]}-{tensors.location}-{quant}.bin"
        if not self._is_current():
            with storage.locked(self.path):
                if not self._is_current():  # another process may have got there first
                    with storage.replacing(self.path) as file:
                        self._convert(tensors, cpu, file, progress)
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), self._size, prot=mmap.PROT_READ)
        with contextlib.suppress(AttributeError, OSError):  # only a hint, and only on Linux
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(mapping, np.uint8)

    @property
    def bytes_per_pass(self) -> int:
        """A pass reads every weight, but only a few rows of an embedding that is not also the head."""
        return sum(part.size for name, part in self._parts.items() if name != "embedding" or "head" not in self._parts)

    def vector(self, name: str) -> NDArray[np.float32]:
        return self._slice(name).view(np.float32)

    def matrix(self, name: str) -> PackedMatrix:
        part = self._parts[name]
        return PackedMatrix(self._slice(name), part.format, part.outputs, part.inputs)

    def _slice(self, name: str) -> NDArray[np.uint8]:
        return self.bytes[self._offsets[name] :][: self._parts[name].size]

    def _is_current(self) -> bool:
        if not self.path.is_file() or self.path.stat().st_size != self._size:
            return False
        with self.path.open("rb") as file:
            return file.read(len(self._header)) == self._header

    def _convert(self, tensors: Tensors, cpu: _native.Cpu, file: BinaryIO, progress: bool) -> None:
        from tqdm import tqdm

        file.write(self._header)
        with tqdm(desc="Converting weights", total=self._size, unit="B", unit_scale=True, disable=not progress) as bar:
            for name, part in self._parts.items():
                file.write(bytes(self._offsets[name] - file.tell()))
                file.write(_packed(part, tensors, cpu).data)
                bar.update(file.tell() - bar.n)
            bar.update(file.write(bytes(self._size - file.tell())))


def _packed(part: _Part, tensors: Tensors, cpu: _native.Cpu) -> NDArray[np.generic]:
    if not part.inputs:
        return np.concatenate([tensors.rows(name, 0, rows) for name, rows in part.sources.items()])
    packed, first = np.zeros(part.size, np.uint8), 0
    for slab in part.slabs(tensors):
        if not cpu.pack(slab, first, part.outputs, part.format, packed):
            raise ModelError(f"{' or '.join(part.sources)} holds a weight that is not finite, or far too large")
        first += len(slab)
    return packed
