"""A block drafter on the native core."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.native.drafter_weights import Host, block_weights
from forerun.backends.native.output import UNRANKED, OutputLayer, Rows, common_tokens, product, rms_normed
from forerun.backends.native.packed import native_feeds, token_bytes
from forerun.backends.native.parts import unpacked
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.heads.block import CONVOLUTIONS, BlockWeights
from forerun.heads.vocabulary import RECENT_TOKENS, Shortlist


class _Candidates(NamedTuple):
    """The best tokens of one of DFlash2's slots."""

    tokens: NDArray[np.int32]
    logits: Floats
    weights: Floats  # [candidate, rank]: their product with the row of the token before is added to the logits


class NativeBlock:
    def __init__(self, block: BlockWeights, host: Host, progress: bool) -> None:
        self.spec = spec = block.spec
        self._cpu, self._host, cpu = host.cpu, host, host.cpu
        self._weights = weights = block_weights(host, block, progress)

        def add_convolutions(layers: _native.Layers, layer: int) -> None:
            mixer, mlp = (f"block.{layer}.{name}" for name in CONVOLUTIONS)
            parts = [
                (weights.matrix(f"{one}.kernel_projection"), weights.vector(f"{one}.base_kernel"))
                for one in (mixer, mlp)
            ]
            layers.add_convolutions(spec.convolution_taps, *parts)

        with weights.reading():
            layers = weights.layers(spec.block, complete=add_convolutions if spec.convolution_taps else None)
        layers.read_blocks(*(not causal for causal in spec.causal))
        self._core = _native.DraftLayers(cpu, layers)
        self.token_bytes = token_bytes(self.open())
        self._embedding = weights.matrix("embedding") if "embedding" in weights else host.weights.matrix(host.embedding)
        # Either may have more padding. The model's own can be sampled, though hardly ever.
        self._vocab_size = min(spec.block.vocab_size, host.config.vocab_size)

        def output_layer(name: str, *, four_bits: bool) -> OutputLayer:
            if block.listed is not None:
                return OutputLayer(cpu, Rows(cpu, weights.matrix(name), block.listed))
            source, part = (weights, name) if name in weights else (host.weights, "head")
            common = common_tokens(self._vocab_size, spec.block.hidden)
            return OutputLayer.of(cpu, source, part, common, four_bits=four_bits)

        self._output = output_layer("lm_head", four_bits=True)
        self._markov = output_layer("next", four_bits=False) if spec.rank and not spec.candidates else None

    @cached_property
    def key(self) -> str:
        return f"{self._weights.key_with(self.spec.block)} {self.spec.taps}"

    def open(self) -> _native.KvCache:
        return self._core.open()

    def fork(self, cache: _native.KvCache, length: int) -> _native.KvCache:
        return self._cpu.fork(cache, length)

    def shortlist(self) -> Shortlist:
        return self._output.shortlist(self._vocab_size, RECENT_TOKENS)

    def add_context(self, chains: Sequence[Feed[_native.KvCache]], states: Floats) -> None:
        weights = self._weights
        with weights.reading():
            context = product(self._cpu, weights.matrix("fuse"), self.spec.block.hidden, states)
            self._core.add_context(native_feeds(chains), context, weights.vector("context_norm"))

    def forward(self, blocks: Sequence[Feed[_native.KvCache]]) -> Floats:
        config = self.spec.block
        outputs = np.empty((sum(block.n_logits for block in blocks), config.hidden), np.float32)
        with self._host.weights.reading(), self._weights.reading():
            inputs = self._rows(self._embedding, [token for block in blocks for token in block.tokens], config.hidden)
            self._core.forward(native_feeds(blocks), inputs * np.float32(config.embedding_scale), outputs)
            return rms_normed(outputs, self._weights.vector("out_norm"), config.epsilon)

    def score(self, outputs: Floats, shortlists: Sequence[Shortlist]) -> list[Floats] | list[_Candidates]:
        spec, weights = self.spec, self._weights
        with self._host.weights.reading(), weights.reading():
            logits = self._output.logits(outputs * np.float32(spec.block.logit_scale), shortlists)
            if cap := np.float32(spec.block.logit_cap):
                logits = np.where(logits > UNRANKED, cap * np.tanh(logits / cap), logits)
            if not spec.candidates:
                return list(logits)
            gates = product(self._cpu, weights.matrix("selector"), spec.rank, outputs)
            return list(map(self._candidates, logits, gates, shortlists))

    def rank(self, scores: Sequence[Any], previous: list[int], shortlists: Sequence[Shortlist]) -> TopK:
        if not self.spec.rank:
            logits = np.zeros((len(scores), max(map(len, scores))), np.float32)
        else:
            with self._weights.reading():
                before = self._rows(self._weights.matrix("previous"), previous, self.spec.rank)
                if not self._markov:
                    return self._selected(scores, before)
                logits = self._markov.logits(before, shortlists)
        for row, own in zip(logits, scores, strict=True):  # another tenant's ring may have made either longer
            shared = min(len(row), len(own))
            row[:shared] += own[:shared]
            row[shared:] = UNRANKED
        return self._output.top(logits, shortlists)

    def _rows(self, table: _native.PackedMatrix, tokens: list[int], width: int) -> Floats:
        return unpacked(self._cpu, table, [min(token, self._vocab_size - 1) for token in tokens], width)

    def _candidates(self, logits: Floats, gate: Floats, shortlist: Shortlist) -> _Candidates:
        count = min(self.spec.candidates, len(logits))
        columns = np.argpartition(logits, -count)[-count:]
        tokens = self._output.tokens(columns, shortlist)
        return _Candidates(
            tokens, logits[columns], self._rows(self._weights.matrix("next"), tokens.tolist(), len(gate)) * gate
        )

    def _selected(self, slots: Sequence[_Candidates], before: Floats) -> TopK:
        tokens, logits, weights = map(np.stack, zip(*slots, strict=True))
        top = TopK.empty(len(slots), _native.RANKS)
        self._cpu.top_k(logits + np.einsum("scr,sr->sc", weights, before), *top)
        top.probabilities[:, logits.shape[1] :] = 0  # there are fewer candidates than ranks
        return TopK(np.take_along_axis(tokens, top.tokens, 1), top.probabilities)
