"""A drafter's output layer: the rows of some tokens only."""

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL, Format
from forerun.backends.native.parts import pack_rows, unpacked
from forerun.backends.native.weights import PackedWeights
from forerun.core.protocols import TopK
from forerun.core.sampling import Floats
from forerun.heads.vocabulary import Shortlist, rows_by_shortlist

UNRANKED = -1e9  # the logit of a column that stands for no token
_SLAB_ROWS = 512
_WIDE_FORMATS = (Format.q8, Format.q8_0, Format.q6_k)

RowsOf = Callable[[NDArray[np.int32]], tuple[Floats, Floats | None]]  # each token's row, and any bias


def _whole_panels(rows: int) -> int:
    return rows + -rows % PANEL


def common_tokens(vocab_size: int, width: int) -> int:
    """How many of the first tokens a drafter of this width ranks.

    With Qwen3's vocabulary the least leaves out 2 to 3% of English prose and code. Each further 16,000 rows would take
    about as much of a step as they gain.
    """
    return min(vocab_size, max(49_152, 2**27 // width))


def rms_normed(rows: Floats, gains: Floats, epsilon: float) -> Floats:
    normed: Floats = rows * gains / np.sqrt(np.square(rows).mean(1, keepdims=True) + np.float32(epsilon))
    return normed


def product(cpu: _native.Cpu, matrix: _native.PackedMatrix, outputs: int, rows: Floats) -> Floats:
    """With the matrix's first `outputs` rows."""
    result = np.empty((len(rows), _whole_panels(outputs)), np.float32)
    cpu.linear(matrix, np.arange(result.shape[1] // PANEL, dtype=np.int32), np.ascontiguousarray(rows), result)
    return np.ascontiguousarray(result[:, :outputs])


class Rows:
    """The first rows of a matrix, with the token of each."""

    def __init__(self, cpu: _native.Cpu, matrix: _native.PackedMatrix, tokens: NDArray[np.int32]) -> None:
        self._cpu, self._matrix, self.tokens = cpu, matrix, tokens
        self._bias: Floats | None = None

    def write_logits(self, outputs: Floats, logits: Floats) -> None:
        """Columns past the tokens' are left unranked."""
        count = len(self.tokens)
        panels = np.arange(_whole_panels(count) // PANEL, dtype=np.int32)
        self._cpu.linear(self._matrix, panels, outputs, logits[:, : PANEL * len(panels)])
        logits[:, count:] = UNRANKED
        if self._bias is not None:
            logits[:, :count] += self._bias[:count]


class CopiedRows(Rows):
    def __init__(self, cpu: _native.Cpu, rows_of: RowsOf, room: int, width: int, kind: Format) -> None:
        self._rows_of, self._room, self._kind = rows_of, room, kind
        self._packed = np.zeros(_native.packed_bytes(kind, self._room, width), np.uint8)
        self.matrix = _native.PackedMatrix(self._packed, kind, self._room, width)
        super().__init__(cpu, self.matrix, np.empty(0, np.int32))

    def hold(self, tokens: NDArray[np.int32]) -> "CopiedRows":
        """They are at least as many as before. Only the panels that change are packed again."""
        if np.array_equal(tokens, self.tokens):
            return self
        held = len(self.tokens)
        changed = np.concatenate([np.flatnonzero(tokens[:held] != self.tokens), np.arange(held, len(tokens))])
        padded, panels = np.pad(tokens, (0, -len(tokens) % PANEL))[: self._room], np.unique(changed // PANEL)
        for run in np.split(panels, np.flatnonzero(np.diff(panels) > 1) + 1):
            for first in range(PANEL * run[0], end := PANEL * (run[-1] + 1), _SLAB_ROWS):
                rows, bias = self._rows_of(padded[first : min(first + _SLAB_ROWS, end)])
                pack_rows(self._cpu, rows, first, self._room, self._kind, self._packed)
                if bias is not None:
                    self._bias = np.zeros(self._room, np.float32) if self._bias is None else self._bias
                    self._bias[first : first + len(bias)] = bias
        self.tokens = tokens.copy()
        return self


def rows_in(cpu: _native.Cpu, weights: PackedWeights, name: str) -> RowsOf:
    matrix, width = weights.matrix(name), weights.part(name).inputs

    def rows_of(tokens: NDArray[np.int32]) -> tuple[Floats, None]:
        with weights.reading():
            return unpacked(cpu, matrix, tokens.tolist(), width), None

    return rows_of


class OutputLayer:
    """Its columns are the common tokens, and then those of a shortlist's ring, of which it keeps a copy."""

    def __init__(self, cpu: _native.Cpu, common: Rows, new_ring: Callable[[int], CopiedRows] | None = None) -> None:
        self._cpu, self._common, self._new_ring = cpu, common, new_ring
        self._rings = WeakKeyDictionary[Shortlist, CopiedRows]()
        self._first_recent = _whole_panels(len(common.tokens))
        self._common_tokens = np.pad(common.tokens, (0, self._first_recent - len(common.tokens)))

    @classmethod
    def of(cls, cpu: _native.Cpu, weights: PackedWeights, name: str, common: int, *, four_bits: bool) -> "OutputLayer":
        """From a matrix with a row for every token, of which the first are the common ones."""
        part, rows_of, tokens = weights.part(name), rows_in(cpu, weights, name), np.arange(common, dtype=np.int32)
        exact = part.format.value < Format.q8.value
        kind = part.format if exact else Format.q4 if four_bits else Format.q8

        def copy(room: int) -> CopiedRows:
            return CopiedRows(cpu, rows_of, room, part.inputs, kind)

        narrowed = four_bits and part.format in _WIDE_FORMATS
        return cls(cpu, copy(common).hold(tokens) if narrowed else Rows(cpu, weights.matrix(name), tokens), copy)

    def shortlist(self, vocab_size: int, room: int) -> Shortlist:
        return Shortlist(self._common.tokens, vocab_size, room if self._new_ring else 0)

    def logits(self, outputs: Floats, shortlists: Sequence[Shortlist]) -> Floats:
        """[row, column]. Each row has a shortlist."""
        groups, first = rows_by_shortlist(shortlists), self._first_recent
        recent = _whole_panels(max((len(shortlist.recent) for shortlist in groups), default=0))
        logits = np.empty((len(outputs), first + recent), np.float32)
        self._common.write_logits(outputs, logits[:, :first])
        if not (recent and self._new_ring):
            return logits
        for shortlist, rows in groups.items():
            if shortlist not in self._rings:
                self._rings[shortlist] = self._new_ring(shortlist.room)
            own = np.empty((len(rows), recent), np.float32)
            self._rings[shortlist].hold(shortlist.recent).write_logits(outputs[rows], own)
            logits[rows, first:] = own
        return logits

    def tokens(self, columns: NDArray[np.integer], shortlist: Shortlist) -> NDArray[np.int32]:
        common = self._common_tokens.take(columns, mode="clip")
        if not len(shortlist.recent):
            return common
        recent = shortlist.recent.take(columns - self._first_recent, mode="clip")
        return np.where(columns < self._first_recent, common, recent)

    def top(self, logits: Floats, shortlists: Sequence[Shortlist]) -> TopK:
        top = TopK.empty(len(logits), _native.RANKS)
        if len(logits):
            self._cpu.top_k(logits, *top)
        for shortlist, rows in rows_by_shortlist(shortlists).items():
            top.tokens[rows] = self.tokens(top.tokens[rows], shortlist)
        return top
