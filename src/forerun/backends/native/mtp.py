"""A model's own MTP layer on the native core."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL
from forerun.backends.native.plan import plan_mtp
from forerun.backends.native.weights import PackedWeights
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.models.checkpoint import Checkpoint
from forerun.models.config import ModelConfig


class MtpLayer:
    """What a model's own layer and EAGLE-3's have in common."""

    _core: _native.Mtp
    _cpu: _native.Cpu
    _config: ModelConfig
    _model: PackedWeights
    _weights: PackedWeights

    def open(self) -> _native.KvCache:
        return self._core.open()

    def fork(self, cache: _native.KvCache, length: int) -> _native.KvCache:
        return self._cpu.fork(cache, length)

    def earliest_fork(self, cache: _native.KvCache) -> int:
        return cache.earliest

    def commit(self, cache: _native.KvCache, path: list[int]) -> None:
        self._core.commit(cache, path)

    def _rank(
        self, feeds: Sequence[Feed[_native.KvCache]], states: Floats, panels: NDArray[np.int32], outputs: int
    ) -> tuple[TopK, Floats]:
        """Gives places within the panels, of a head with so many outputs."""
        rows = sum(feed.n_logits for feed in feeds)
        logits = np.empty((rows, len(panels) * PANEL), np.float32)
        top, next_states = TopK.empty(rows, _native.RANKS), np.empty((rows, self._config.hidden), np.float32)
        with self._model.reading(), self._weights.reading():
            self._core.forward([(*feed[:4], feed.computed) for feed in feeds], states, panels, logits, next_states)
        padding = max(0, PANEL * (int(panels[-1]) + 1) - outputs)
        self._cpu.top_k(logits[:, : logits.shape[1] - padding], *top)
        return top, next_states


class NativeMtp(MtpLayer):
    taps: tuple[int, ...] = ()
    starts_from_zeros = True  # as in llama.cpp
    shortlist_unit = PANEL  # whole panels of the model's own head, so no copy of it is made

    def __init__(
        self, checkpoint: Checkpoint, quant: str, cpu: _native.Cpu, model: PackedWeights, progress: bool, converted: str
    ) -> None:
        self._config = config = checkpoint.config.mtp()
        self.vocab_size, self._cpu, self._model = config.vocab_size, cpu, model
        tensors = checkpoint.mtp_tensors
        self._weights = weights = PackedWeights(
            checkpoint.files.label, f"{quant}-mtp", plan_mtp(config, tensors, quant), tensors, cpu, progress, converted
        )
        with model.reading(), weights.reading():
            self._model_norm = model.gains("head").copy()
            self._core = _native.Mtp(
                cpu,
                weights.layers(config),
                embedding=model.matrix("head" if checkpoint.tied_head else "embedding"),
                head=model.matrix("head"),
                join=weights.matrix("join"),
                embedding_norm=weights.vector("embedding_norm"),
                state_norm=weights.vector("state_norm"),
                final_norm=weights.vector("final_norm") if "final_norm" in weights else self._model_norm,
            )

    def as_inputs(self, states: Floats) -> Floats:
        factors = 1 / np.sqrt(np.square(states).mean(axis=1, keepdims=True) + self._config.epsilon)
        return np.asarray(states * factors * self._model_norm, np.float32)

    def forward(
        self, feeds: Sequence[Feed[_native.KvCache]], states: Floats, shortlist: NDArray[np.int32]
    ) -> tuple[TopK, Floats]:
        top, next_states = self._rank(feeds, states, shortlist, self.vocab_size)
        return TopK(shortlist[top.tokens // PANEL] * PANEL + top.tokens % PANEL, top.probabilities), next_states
