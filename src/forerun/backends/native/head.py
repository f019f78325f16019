"""A head on the native core."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL, Format
from forerun.backends.native.parts import Part, pack_rows, packed_matrix, unpacked
from forerun.backends.native.plan import plan_head
from forerun.backends.native.weights import PackedWeights
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.errors import ModelError
from forerun.heads.spec import HeadWeights
from forerun.heads.vocabulary import Shortlist, rows_by_shortlist

_RECENT_ROWS = 768  # of tokens that a shortlist copies
_RECENT_PANELS = 2048  # of the model's own output layer, where nothing is copied
_SLAB_ROWS = 512
_UNRANKED = -1e9  # the bias of a row that stands for no token


class _OutputRows:
    """Some panels of an output layer, with each row's token and bias."""

    def __init__(self, matrix: _native.PackedMatrix, tokens: NDArray[np.int32], bias: Floats | float = 0) -> None:
        padding = -len(tokens) % PANEL
        self.matrix, self.tokens = matrix, np.pad(tokens, (0, padding))
        self.panels = np.arange(len(self.tokens) // PANEL, dtype=np.int32)
        self.bias = np.pad(np.zeros(len(tokens), np.float32) + bias, (0, padding), constant_values=_UNRANKED)

    def logits(self, cpu: _native.Cpu, outputs: Floats) -> Floats:
        logits = np.empty((len(outputs), len(self.tokens)), np.float32)
        if logits.size:
            cpu.linear(self.matrix, self.panels, outputs, logits)
            logits += self.bias
        return logits


class _CopiedRows:
    """An output layer of some tokens only."""

    def __init__(self, head: "NativeHead", size: int, kind: Format) -> None:
        self._head, self._kind, self._bias = head, kind, np.zeros(size, np.float32)
        self._packed = np.zeros(_native.packed_bytes(kind, size, head.spec.block.hidden), np.uint8)
        self._matrix = _native.PackedMatrix(self._packed, kind, size, head.spec.block.hidden)

    def holding(self, tokens: NDArray[np.int32], firsts: Iterable[int], slab: int) -> _OutputRows:
        """Only the slabs that start at `firsts` are new."""
        padded = np.pad(tokens, (0, len(self._bias) - len(tokens)))  # panels are packed whole
        for first in firsts:
            rows, bias = self._head.output_rows(padded[first : first + slab])
            pack_rows(self._head.cpu, rows, first, len(self._bias), self._kind, self._packed)
            self._bias[first : first + len(bias)] = bias
        return _OutputRows(self._matrix, tokens, self._bias[: len(tokens)])


class _Shortlist(Shortlist):
    def __init__(self, head: "NativeHead", vocabulary: NDArray[np.int32], room: int, unit: int) -> None:
        super().__init__(vocabulary, head.vocab_size, room, unit)
        self._head, self.recent = head, _OutputRows(head.lm_head, self.units[:0])
        self._copies = _CopiedRows(head, room, head.fine_format) if room and unit == 1 else None

    def _changed(self, places: NDArray[np.intp]) -> None:
        units = self.units[: self.count]
        if self._copies:
            self.recent = self._copies.holding(units, np.unique(places - places % PANEL).tolist(), PANEL)
            return
        tokens = (PANEL * units[:, None] + np.arange(PANEL, dtype=np.int32)).ravel()
        known = tokens < self._head.vocab_size
        self.recent = _OutputRows(self._head.lm_head, np.where(known, tokens, 0), np.float32(_UNRANKED) * ~known)
        self.recent.panels = units


class NativeHead:
    def __init__(
        self,
        head: HeadWeights,
        cpu: _native.Cpu,
        model: PackedWeights,
        model_quant: str,
        progress: bool,
        place: str,
    ) -> None:
        """`place` is the option `converted`."""
        self.spec = spec = head.spec
        self.cpu, self._model, self._vocabulary = cpu, model, head.vocabulary
        self.lm_head, self.vocab_size = model.matrix("head"), model.part("head").outputs
        quant = head.quant or model_quant if model.quantised else "none"
        parts, (label, kind) = plan_head(head, quant), head.stored_as or ("", "")
        self._weights = weights = PackedWeights(
            label, f"{quant}-{kind}", parts, head.tensors, cpu, progress and bool(label), place if label else "memory"
        )
        own = [name for name in spec.shapes() if name in weights]
        with weights.reading():
            self._core = _native.Head(
                cpu,
                weights.layers(spec.block),
                _native.HeadSpec(
                    state_width=spec.state_width,
                    token_width=spec.token_width,
                    state_part=spec.state_part,
                    input_epsilon=spec.input_epsilon,
                    entry=_native.Intake[spec.entry.name.lower()],
                    decoder=_native.Intake[spec.decoder.name.lower()],
                    groups=spec.groups,
                    mlps=spec.mlps,
                    levels=spec.levels,
                    residual_levels=spec.residual_levels,
                    normed_residual=spec.normed_residual,
                    carries_output=spec.carries_output,
                ),
                {name: weights.matrix(name) for name in own if isinstance(parts[name], Part)},
                {name: weights.vector(name) for name in own if not isinstance(parts[name], Part)},
            )
        embedding = model.matrix("embedding" if spec.embeds and "embedding" in model else "head")
        self._embedding = weights.matrix("embedding") if "embedding" in weights else embedding
        self.fine_format = Format.q8 if model.quantised else Format.f32
        if spec.widens:
            if not (scale := weights.vector("targets.scale")).all():
                raise ModelError("the heads' tensor targets.scale holds a zero")
            out = head.tensors.finite("out.weight", (spec.model_width, spec.block.hidden))
            self._narrowing = _OutputRows(
                packed_matrix(cpu, out.T / scale, self.fine_format), np.zeros(spec.block.hidden, np.int32)
            )
            self._out_bias = weights.vector("out_bias") / scale + weights.vector("targets.mean")

        if "head" in weights:  # its output layer has no rows for other tokens
            self._common, self._ring = _OutputRows(weights.matrix("head"), head.vocabulary), (0, 1)
        elif spec.embeds:  # it ranks the first panels of the model's own, of which no copy is needed
            self._common, self._ring = _OutputRows(self.lm_head, head.vocabulary), (_RECENT_PANELS, PANEL)
        else:
            copies = _CopiedRows(self, len(head.vocabulary), Format.q4 if model.quantised else Format.f32)
            self._common = copies.holding(head.vocabulary, range(0, len(head.vocabulary), _SLAB_ROWS), _SLAB_ROWS)
            self._ring = _RECENT_ROWS, 1

    def output_rows(self, tokens: NDArray[np.int32]) -> tuple[Floats, Floats]:
        """Each token's row of the output layer, and its bias.

        A last map to the model's width is multiplied into the LM head, so that the layer is as narrow as the head.
        """
        with self._model.reading():
            rows = unpacked(self.cpu, self.lm_head, tokens.tolist(), self.spec.model_width)
        if not self.spec.widens:
            return rows, np.zeros(len(rows), np.float32)
        bias = np.einsum("th,h->t", rows, self._out_bias)  # BLAS's threads would spin against ours
        return self._narrowing.logits(self.cpu, rows)[:, : self.spec.block.hidden], bias

    def open(self) -> _native.KvCache:
        return self._core.open()

    def fork(self, cache: _native.KvCache, length: int) -> _native.KvCache:
        return self.cpu.fork(cache, length)

    def earliest_fork(self, cache: _native.KvCache) -> int:
        return cache.earliest

    def commit(self, cache: _native.KvCache, path: list[int]) -> None:
        self._core.commit(cache, path)

    def shortlist(self) -> Shortlist:
        return _Shortlist(self, self._vocabulary, *self._ring)

    def forward(
        self, level: int, feeds: Sequence[Feed[_native.KvCache]], states: Floats, shortlists: Sequence[Shortlist]
    ) -> tuple[TopK, Floats]:
        cpu, top = self.cpu, TopK.empty(len(shortlists), _native.RANKS)
        carried, outputs = np.empty((2, len(shortlists), self.spec.block.hidden), np.float32)
        tokens = [token for feed in feeds for token in feed.tokens[feed.computed :]]
        with self._model.reading(), self._weights.reading():
            embedded = unpacked(cpu, self._embedding, tokens, self.spec.token_width)
            trees = [(*feed[:4], feed.computed) for feed in feeds] if self.spec.attends else []
            self._core.forward(level, trees, states, embedded, carried, outputs)
            common = self._common.logits(cpu, outputs)
            for shortlist, rows in rows_by_shortlist(shortlists).items():
                assert isinstance(shortlist, _Shortlist)
                own, recent = TopK.empty(len(rows), _native.RANKS), shortlist.recent
                cpu.top_k(np.concatenate([common[rows], recent.logits(cpu, outputs[rows])], 1), *own)
                top.tokens[rows] = np.concatenate([self._common.tokens, recent.tokens])[own.tokens]
                top.probabilities[rows] = own.probabilities
        return top, carried
