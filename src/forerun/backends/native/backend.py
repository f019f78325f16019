"""The engine's Backend, on the C++ transformer."""

from collections.abc import Sequence

import numpy as np

from forerun import _native
from forerun.backends.native.weights import PackedWeights
from forerun.checkpoint.model import Checkpoint
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.errors import InputError


class NativeBackend:
    def __init__(self, checkpoint: Checkpoint, quant: str, isa: str, threads: int, progress: bool = False) -> None:
        config = checkpoint.config
        self.vocabulary, self.context = config.vocabulary, config.context
        self.isa, self.threads = isa, threads
        try:
            self.cpu = _native.Cpu(isa, threads)
        except RuntimeError as error:
            raise InputError(f"cannot start {threads} threads: {error}") from None
        self.weights = weights = PackedWeights(checkpoint, quant, self.cpu, progress)
        self._model = _native.Model(
            self.cpu,
            heads=config.heads,
            kv_heads=config.kv_heads,
            context=config.context,
            epsilon=config.epsilon,
            frequencies=np.array(config.rotary_frequencies, np.float32),
            embedding=weights.matrix("head" if config.tied_head else "embedding"),
            layers=[
                (
                    weights.gains(f"{layer}.qkv"),
                    weights.matrix(f"{layer}.qkv"),
                    weights.matrix(f"{layer}.out"),
                    weights.gains(f"{layer}.gate_up"),
                    weights.matrix(f"{layer}.gate_up"),
                    weights.matrix(f"{layer}.down"),
                )
                for layer in range(config.layers)
            ],
            final_norm=weights.gains("head"),
            head=weights.matrix("head"),
            half_cache=quant != "none",
        )
        self._logits = np.empty((1, self._model.logits_stride), np.float32)

    def open(self) -> _native.KvCache:
        return self._model.open()

    def forward(self, feeds: Sequence[Feed]) -> Floats:
        rows = sum(feed.scored for feed in feeds)
        if rows > len(self._logits):
            # Room to spare costs nothing until it is written, and spares the page faults of growing again.
            self._logits = np.empty((max(2 * rows, 32), self._model.logits_stride), np.float32)
        self._model.forward(feeds, self._logits)
        return self._logits[:rows, : self.vocabulary]

    def commit(self, cache: _native.KvCache, path: list[int]) -> None:
        self._model.commit(cache, path)

    def top_k(self, logits: Floats, k: int) -> TopK:
        top = TopK(np.empty((len(logits), k), np.int32), np.empty((len(logits), k), np.float32))
        if k:
            self.cpu.top_k(logits, *top)
        return top
