"""The parts of a native model: how each is packed from its tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL, Format
from forerun.checkpoint.tensors import REPACKED, Tensors
from forerun.core.sampling import Floats
from forerun.errors import ModelError

EACH = "*"  # in a source's name, for an expert's number
_SLAB_WEIGHTS = 1 << 21  # read at a time, which bounds the memory


def _relative(sizes: NDArray[np.floating]) -> Floats:
    """In units of their mean, and never near zero."""
    return np.asarray(sizes / (sizes.mean() + 1e-30) + 0.03, np.float32)


@dataclass(frozen=True)
class Vector:
    """A bias, or the gains of a norm that no matrix follows."""

    sources: dict[str, int]  # tensor name -> values

    @property
    def size(self) -> int:
        return 4 * sum(self.sources.values())

    def pack(self, tensors: Tensors, cpu: _native.Cpu) -> NDArray[np.uint8]:
        return np.concatenate([tensors.vector(name, size) for name, size in self.sources.items()]).view(np.uint8)


@dataclass(frozen=True)
class Part:
    """A matrix, and the gains of the norm before it if there is one."""

    sources: dict[str, int]  # tensor name -> rows
    inputs: int
    format: Format
    stored: str  # the sources' type, or the first one's if they are decoded
    norm: str | None = None
    in_turn: bool = False  # the sources alternate by panels, instead of being stacked
    balanced: bool = False
    experts: int = 0  # so many matrices follow each other, each in whole panels

    @property
    def _height(self) -> int:
        """Of one expert, or of all."""
        return sum(rows + (-rows % PANEL if self.in_turn else 0) for rows in self.sources.values())

    @property
    def outputs(self) -> int:
        return self.experts * (self._height + -self._height % PANEL) if self.experts else self._height

    def each_sources(self) -> Iterator[dict[str, int]]:
        """Each expert's sources, or else the only ones."""
        for expert in range(self.experts or 1):
            yield {name.replace(EACH, str(expert)): rows for name, rows in self.sources.items()}

    def rows_of_sources(self) -> Iterator[NDArray[np.intp]]:
        """Where each source's rows lie in the matrix, or in one expert's."""
        first = 0
        for turn, height in enumerate(self.sources.values()):
            rows = np.arange(height)
            yield (rows // PANEL * len(self.sources) + turn) * PANEL + rows % PANEL if self.in_turn else first + rows
            first += height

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
            gains[:] = tensors.vector(self.norm, self.inputs)
        first = 0
        with np.errstate(all="ignore"):  # weights that are not finite are reported below
            balance = self._balance(tensors, gains) if self.balanced else None
            for sources in self.each_sources():
                for slab in self._slabs(tensors, sources):
                    if not self._pack_slab(cpu, slab if balance is None else slab / balance, first, matrix):
                        names = " or ".join(tensors.by_name[name].name for name in sources)
                        raise ModelError(f"{names} holds a weight that is not finite, or far too large")
                    first += len(slab)
            if balance is not None:
                gains *= balance
        return packed

    def _pack_slab(self, cpu: _native.Cpu, slab: NDArray[Any], first: int, matrix: NDArray[np.uint8]) -> bool:
        if self.stored not in REPACKED:
            return cpu.pack(slab, first, self.outputs, self.format, matrix)
        return cpu.repack(slab, first, self.outputs, self.inputs, self.format, matrix)

    @property
    def _slab_rows(self) -> int:
        return max(1, _SLAB_WEIGHTS // self.inputs // PANEL) * PANEL

    def _balance(self, tensors: Tensors, gains: Floats) -> Floats:
        """A factor for each input to move from the weights to the gains, which leaves the product as it is.

        Rounding hurts most in the few channels whose activations are huge. Training leaves those with
        small weights in the value and up projections, which gives them away without running the model.
        """
        squares = np.zeros(self.inputs)
        for sources in self.each_sources():
            name, rows = list(sources.items())[-1]
            for start in range(0, rows, self._slab_rows):
                slab = tensors.stored_rows(name, start, min(start + self._slab_rows, rows))
                squares += np.square(slab, out=slab).sum(axis=0)

        return np.sqrt(_relative(np.sqrt(squares)) / np.sqrt(_relative(np.abs(gains))))

    def _slabs(self, tensors: Tensors, sources: dict[str, int]) -> Iterator[NDArray[Any]]:
        """The rows in the matrix's order, in whole panels until the last."""
        height = self._slab_rows
        for start in range(0, self._height // len(sources) if self.in_turn else self._height, height):
            pieces, first = [], start
            for name, rows in sources.items():
                if first < rows and first + height > 0:
                    pieces.append(tensors.stored_rows(name, max(first, 0), min(first + height, rows)))
                first -= 0 if self.in_turn else rows
            if self.in_turn or self.experts:
                pieces = [np.pad(piece, ((0, -len(piece) % PANEL), (0, 0))) for piece in pieces]
                width = pieces[0].shape[1]
                yield np.stack([piece.reshape(-1, PANEL, width) for piece in pieces], 1).reshape(-1, width)
            else:
                yield np.concatenate(pieces)


def pack_rows(cpu: _native.Cpu, rows: Floats, first: int, outputs: int, kind: Format, out: NDArray[np.uint8]) -> None:
    if not cpu.pack(np.ascontiguousarray(rows), first, outputs, kind, out):
        raise ModelError("a drafter's output layer holds a weight that is far too large")


def packed_matrix(cpu: _native.Cpu, weights: Floats, kind: Format) -> _native.PackedMatrix:
    packed = np.zeros(_native.packed_bytes(kind, *weights.shape), np.uint8)
    pack_rows(cpu, weights, 0, len(weights), kind, packed)
    return _native.PackedMatrix(packed, kind, *weights.shape)


def unpacked(cpu: _native.Cpu, matrix: _native.PackedMatrix, rows: list[int], width: int) -> Floats:
    cpu.unpack(matrix, rows, values := np.empty((len(rows), width), np.float32))
    return values
