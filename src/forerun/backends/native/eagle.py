"""EAGLE-3 heads on the native core. They are an MTP layer that reads three states, and has its own output layer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import PANEL, Format
from forerun.backends.native.mtp import MtpLayer
from forerun.backends.native.parts import rows_of
from forerun.backends.native.plan import plan_eagle
from forerun.backends.native.weights import PackedWeights
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.errors import ModelError
from forerun.heads.eagle import EagleHeads
from forerun.models.checkpoint import Checkpoint


class NativeEagle(MtpLayer):
    shortlist_unit = 0  # it has a vocabulary of its own
    starts_from_zeros = False

    def __init__(
        self, heads: EagleHeads, target: Checkpoint, cpu: _native.Cpu, model: PackedWeights, progress: bool, place: str
    ) -> None:
        self._config = config = heads.config_for(target.files.name, target.config)
        self.taps, self._tokens = heads.taps(target.config), heads.vocabulary(target.config)
        self.vocab_size, self._cpu, self._model = target.config.vocab_size, cpu, model
        self._tapped, quant = len(self.taps) * target.config.hidden, "q4" if model.quantised else "none"
        parts = plan_eagle(config, heads, self._tapped, len(self._tokens), quant)
        if config.hidden != target.config.hidden and not {"embedding", "head"} <= parts.keys():
            raise ModelError(
                f"the heads {heads.name} differ from the model in width, and lack their own embedding or head"
            )
        label, variant = heads.files.label, f"{quant}-eagle3"
        self._weights = weights = PackedWeights(label, variant, parts, heads.tensors, cpu, progress, place)
        own_embedding = "embedding" in weights and weights.part("embedding").outputs >= self.vocab_size
        with model.reading(), weights.reading():
            if "head" in weights:
                head = weights.matrix("head")
            else:
                kind = Format.q4 if model.quantised else Format.f32
                head = rows_of(cpu, model.matrix("head"), config.hidden, self._tokens, kind)
            shared = "head" if target.tied_head else "embedding"
            self._fuse_gains = weights.gains("fuse").copy()
            self._core = _native.Mtp(
                cpu,
                weights.layers(config),
                embedding=weights.matrix("embedding") if own_embedding else model.matrix(shared),
                head=head,
                join=None,
                embedding_norm=weights.vector("embedding_norm"),
                state_norm=weights.vector("state_norm"),
                final_norm=weights.vector("final_norm"),
                normed_residual=heads.normed_residual,
            )
        self._fuse, self._panels = weights.matrix("fuse"), np.arange(-(-len(self._tokens) // PANEL), dtype=np.int32)
        heads.files.remember()

    def as_inputs(self, states: Floats) -> Floats:
        fused = np.empty((len(states), self._config.hidden), np.float32)
        tapped = np.ascontiguousarray(states[:, : self._tapped])
        with self._weights.reading():
            self._cpu.linear(self._fuse, tapped, fused, self._fuse_gains, self._config.epsilon)
        return fused

    def forward(
        self, feeds: Sequence[Feed[_native.KvCache]], states: Floats, shortlist: NDArray[np.int32]
    ) -> tuple[TopK, Floats]:
        top, next_states = self._rank(feeds, states, self._panels, len(self._tokens))
        return TopK(self._tokens[top.tokens], top.probabilities), next_states
