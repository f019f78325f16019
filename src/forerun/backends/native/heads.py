"""Trained heads on the native core. They are quantised as they are loaded."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.backends.native.packed import PackedParts
from forerun.backends.native.parts import Part, Vector, rows_of
from forerun.backends.native.plan import plan_layers, plan_part, tensors_in
from forerun.backends.native.weights import PackedWeights
from forerun.core.protocols import Feed, TopK
from forerun.core.sampling import Floats
from forerun.heads.design import decoder_groups
from forerun.heads.files import VOCABULARY, TrainedHeads
from forerun.models.config import ModelConfig


def _plan(heads: TrainedHeads, config: ModelConfig, quant: str) -> dict[str, Part | Vector]:
    design, hidden = heads.design, config.hidden
    parts = plan_layers(config.block(design.block_layers), heads.tensors, "block", quant)

    def add(name: str, matrix: str, outputs: int, inputs: int) -> None:
        parts[name] = plan_part(heads.tensors, matrix, outputs, inputs, quant)

    for name in ["entry"] * design.early_merge + ["decoder"] * design.regressive:
        if design.attentive:
            add(name, f"{name}.query", hidden, hidden)
            add(f"{name}.key_value", f"{name}.key_value", 2 * hidden, hidden)
        else:
            add(name, f"{name}.mix", hidden, 2 * hidden)
    for level in range(design.depth):
        add(f"heads.{level}", f"heads.{level}.linear", hidden, design.head_inputs(level, hidden))
    heads.tensors.check_all_used({VOCABULARY, *tensors_in(parts), *(f"{name}.norm.weight" for name in parts)})
    return parts


class NativeHeads:
    def __init__(
        self,
        heads: TrainedHeads,
        vocabulary: NDArray[np.int32],
        config: ModelConfig,
        cpu: _native.Cpu,
        model: PackedWeights,
        quant: str,
    ) -> None:
        design, parts = heads.design, _plan(heads, config, quant)
        packed = PackedParts(parts, {name: part.pack(heads.tensors, cpu) for name, part in parts.items()})

        def norm(name: str) -> Floats:
            return heads.tensors.vector(f"{name}.norm.weight", config.hidden)

        def decoder(name: str) -> tuple[Floats, _native.PackedMatrix, _native.PackedMatrix | None]:
            return norm(name), packed.matrix(name), packed.matrix(f"{name}.key_value") if design.attentive else None

        self.depth, self._vocabulary, self._cpu = design.depth, vocabulary, cpu
        model_head, self._reading = model.matrix("head"), model.reading
        with self._reading():
            draft_head = rows_of(cpu, model_head, config.hidden, vocabulary, packed.part("heads.0").format)
        self._core = _native.Heads(
            cpu,
            packed.layers(config.block(design.block_layers)),
            model_head=model_head,
            draft_head=draft_head,
            groups=decoder_groups(config.hidden, config.heads),
            residual=not design.early_merge,
            entry=decoder("entry") if design.early_merge else None,
            merger=decoder("decoder") if design.regressive else None,
            heads=[(packed.matrix(f"heads.{level}"), norm(f"heads.{level}")) for level in range(design.depth)],
        )

    def open(self) -> _native.KvCache:
        return self._core.open()

    def fork(self, cache: _native.KvCache, length: int) -> _native.KvCache:
        return self._cpu.fork(cache, length)

    def start(self, runs: Sequence[Feed[_native.KvCache]], states: Floats) -> TopK:
        top = TopK.empty(sum(run.n_logits for run in runs), _native.RANKS)
        with self._reading():
            self._core.start([(*run[:4], 0) for run in runs], states, *top)
        return TopK(self._vocabulary[top.tokens], top.probabilities)

    def descend(self, parents: list[int], tokens: list[int]) -> TopK:
        top = TopK.empty(len(tokens), _native.RANKS)
        with self._reading():
            self._core.descend(parents, tokens, *top)
        return TopK(self._vocabulary[top.tokens], top.probabilities)
