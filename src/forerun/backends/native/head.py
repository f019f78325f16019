"""A head on the native core."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Format
from forerun.backends.native.drafter_weights import Host, head_weights
from forerun.backends.native.output import CopiedRows, OutputLayer, Rows, product, rows_in
from forerun.backends.native.packed import native_feeds, token_bytes
from forerun.backends.native.parts import packed_matrix, unpacked
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.errors import ModelError
from forerun.heads.spec import HeadWeights
from forerun.heads.vocabulary import RECENT_TOKENS, Shortlist

_RECENT_BESIDE_TRAINED = 768  # trained heads list the tokens of the model's own answers, and so miss fewer


class NativeHead:
    def __init__(self, head: HeadWeights, host: Host, progress: bool) -> None:
        self.spec = spec = head.spec
        self._cpu, self._host, model = host.cpu, host, host.weights
        self._weights = weights = head_weights(host, head, progress)
        own = {name: shape for name, shape in spec.shapes().items() if name in weights}
        with weights.reading():
            self._core = _native.Head(
                host.cpu,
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
                {name: weights.matrix(name) for name, shape in own.items() if len(shape) > 1},
                {name: weights.vector(name) for name, shape in own.items() if len(shape) == 1},
            )
        self.token_bytes = token_bytes(self.open())
        embedding = model.matrix(host.embedding if spec.embeds else "head")
        self._embedding = weights.matrix("embedding") if "embedding" in weights else embedding
        self._output = self._output_layer(head)

    @cached_property
    def key(self) -> str:
        return f"{self._weights.key_with(self.spec.block)} {self.spec.taps}"

    def _output_layer(self, head: HeadWeights) -> OutputLayer:
        spec, cpu, model, weights = self.spec, self._cpu, self._host.weights, self._weights
        if "lm_head" in weights:  # it has no rows for other tokens
            return OutputLayer(cpu, Rows(cpu, weights.matrix("lm_head"), head.vocabulary))
        if spec.embeds:
            return OutputLayer.of(cpu, model, "head", len(head.vocabulary), four_bits=True)
        coarse, fine = (Format.q4, Format.q8) if model.quantised else (Format.f32, Format.f32)
        rows_of = model_rows = rows_in(cpu, model, "head")
        if spec.widens:  # a last map to the model's width is multiplied in, so that the layer is as narrow as the head
            if not (scale := weights.vector("targets.scale")).all():
                raise ModelError("the heads' tensor targets.scale holds a zero")
            out = head.tensors.finite("out.weight", (spec.model_width, spec.block.hidden))
            narrowing = packed_matrix(cpu, out.T / scale, fine)
            out_bias = weights.vector("out_bias") / scale + weights.vector("targets.mean")

            def rows_of(tokens: NDArray[np.int32]) -> tuple[Floats, Floats]:
                rows, _ = model_rows(tokens)
                bias = np.einsum("th,h->t", rows, out_bias)  # BLAS's threads would spin against ours
                return product(cpu, narrowing, spec.block.hidden, rows), bias

        copy = partial(CopiedRows, cpu, rows_of, width=spec.block.hidden)
        return OutputLayer(cpu, copy(len(head.vocabulary), kind=coarse).hold(head.vocabulary), partial(copy, kind=fine))

    def open(self) -> _native.KvCache:
        return self._core.open()

    def fork(self, cache: _native.KvCache, length: int) -> _native.KvCache:
        return self._cpu.fork(cache, length)

    def earliest_fork(self, cache: _native.KvCache) -> int:
        return cache.earliest

    def commit(self, cache: _native.KvCache, path: list[int]) -> None:
        self._core.commit(cache, path)

    def shortlist(self) -> Shortlist:
        room = RECENT_TOKENS if self.spec.embeds else _RECENT_BESIDE_TRAINED
        return self._output.shortlist(self._host.config.vocab_size, room)

    def forward(
        self, level: int, feeds: Sequence[Feed[_native.KvCache]], states: Floats, shortlists: Sequence[Shortlist]
    ) -> tuple[TopK, Floats]:
        carried, outputs = np.empty((2, len(shortlists), self.spec.block.hidden), np.float32)
        tokens = [token for feed in feeds for token in feed.tokens[feed.computed :]]
        with self._host.weights.reading(), self._weights.reading():
            embedded = unpacked(self._cpu, self._embedding, tokens, self.spec.token_width)
            trees = native_feeds(feeds) if self.spec.attends else []
            self._core.forward(level, trees, states, embedded, carried, outputs)
            return self._output.top(self._output.logits(outputs, shortlists), shortlists), carried
