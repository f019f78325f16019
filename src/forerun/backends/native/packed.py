"""Packed parts, and how they are handed to the core."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Activation, Format, Projects
from forerun.backends.native.parts import Part, Vector
from forerun.core.protocols import Feed
from forerun.core.sampling import Floats
from forerun.models.config import DeltaNet, ModelConfig

_ACTIVATIONS = {
    "silu": Activation.silu,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
    "clamped_swiglu": Activation.clamped_swiglu,
}
_PROJECTS = {"q": Projects.queries, "qk": Projects.keys, "qkv": Projects.values}


def _attention_shape(config: ModelConfig, *, sliding: bool) -> tuple[int, int, int, tuple[float, ...], float]:
    rotary = config.window_rotary if sliding else config.rotary
    return *config.heads_of(sliding=sliding), max(config.windows, default=0) * sliding, rotary.frequencies, rotary.gain


def native_feeds(
    feeds: Sequence[Feed[_native.KvCache]],
) -> list[tuple[_native.KvCache, list[int], list[int], int, int]]:
    return [(feed.cache, feed.tokens, feed.parents, feed.n_logits, feed.computed) for feed in feeds]


def token_bytes(cache: _native.KvCache) -> int:
    """If no window ever lets go of a page."""
    return cache.token_bytes(sliding=False) + cache.token_bytes(sliding=True)


class PackedParts:
    """Parts, each with the bytes that its `pack` gave."""

    def __init__(self, parts: Mapping[str, Part | Vector], packed: Mapping[str, NDArray[np.uint8]]) -> None:
        self._parts, self._packed = parts, packed
        matrices = [part for part in parts.values() if isinstance(part, Part)]
        self.types = sorted({part.stored for part in matrices})
        self.quantised = any(part.format.value >= Format.q8.value for part in matrices)
        self.usual_cache_type = "f16" if self.quantised else "f32"

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def part(self, name: str) -> Part:
        part = self._parts[name]
        assert isinstance(part, Part)
        return part

    def gains(self, name: str) -> Floats:
        return self._packed[name][self.part(name).matrix_bytes :].view(np.float32)

    def matrix(self, name: str) -> _native.PackedMatrix:
        part = self.part(name)
        return _native.PackedMatrix(self._packed[name][: part.matrix_bytes], part.format, part.outputs, part.inputs)

    def _pieces(self, name: str) -> list[_native.PackedMatrix]:
        return [self.matrix(piece) for piece in (name, f"{name}.1", f"{name}.2", f"{name}.3") if piece in self._parts]

    def vector(self, name: str) -> Floats:
        return self._packed.get(name, np.empty(0, np.uint8)).view(np.float32)

    def _add_experts(self, layers: _native.Layers, layer: int, config: ModelConfig) -> None:
        assert config.experts
        layers.add_router(
            norm=self.gains(f"{layer}.router")
            * np.float32(config.hidden**-0.5 if config.family.mlp_beside_experts else 1),
            matrix=self.matrix(f"{layer}.router"),
            used=config.experts.used,
            normalised=config.experts.normalised,
            bias=self.vector(f"{layer}.router_bias"),
            scales=self.vector(f"{layer}.expert_scales"),
            gate_bias=self.vector(f"{layer}.gate_bias"),
            up_bias=self.vector(f"{layer}.up_bias"),
            down_bias=self.vector(f"{layer}.down_bias"),
            out_norm=self.vector(f"{layer}.experts_norm"),
        )
        if f"{layer}.shared_down" in self:
            layers.add_shared_expert(
                logit=self.matrix(f"{layer}.shared_logit") if f"{layer}.shared_logit" in self else None,
                norm=self.gains(f"{layer}.shared_gate_up"),
                gate_up=self._pieces(f"{layer}.shared_gate_up"),
                down=self.matrix(f"{layer}.shared_down"),
                out_norm=self.vector(f"{layer}.shared_norm"),
            )

    def _add_delta_net(self, layers: _native.Layers, layer: int, delta: DeltaNet) -> None:
        layers.add_delta_net(
            key_heads=delta.key_heads,
            value_heads=delta.value_heads,
            key_dim=delta.key_dim,
            value_dim=delta.value_dim,
            taps=delta.taps,
            tiled=delta.tiled,
            convolution=self.vector(f"{layer}.convolution"),
            rates=self.vector(f"{layer}.rates"),
            step_bias=self.vector(f"{layer}.step_bias"),
            norm=self.vector(f"{layer}.head_norm"),
        )

    def layers(
        self,
        config: ModelConfig,
        cache_type: str | None = None,
        complete: Callable[[_native.Layers, int], None] | None = None,
    ) -> _native.Layers:
        """`complete` adds a drafter's own parts to the last layer so far, and is told its number."""
        layers = _native.Layers(
            hidden=config.hidden,
            heads=config.heads,
            max_context=config.max_context,
            epsilon=config.epsilon,
            attention_scale=config.attention_scale,
            residual_scale=config.residual_scale,
            gated_attention=config.family.gated_attention,
            activation=_ACTIVATIONS[config.family.activation],
            value_norm=config.family.value_norm,
            full=_attention_shape(config, sliding=False),
            sliding=_attention_shape(config, sliding=True),
            cache_type=_native.CacheType[cache_type or self.usual_cache_type],
        )
        if config.layer_embedding:
            layers.add_embeddings(
                self.matrix("layer_embedding"), self.matrix("layer_projection"), self.vector("layer_projection_norm")
            )
        for layer, window in enumerate(config.windows):
            layers.add(
                attention_norm=self.gains(f"{layer}.qkv"),
                qkv=self._pieces(f"{layer}.qkv"),
                qkv_bias=self.vector(f"{layer}.qkv_bias"),
                query_norm=self.vector(f"{layer}.query_norm"),
                key_norm=self.vector(f"{layer}.key_norm"),
                projects=_PROJECTS[config.projections(layer)],
                sliding=bool(window),
                sinks=self.vector(f"{layer}.sinks"),
                out_bias=self.vector(f"{layer}.out_bias"),
                out=self.matrix(f"{layer}.out"),
                out_norm=self.vector(f"{layer}.out_norm"),
                mlp_norm=self.gains(f"{layer}.gate_up"),
                gate_up=self._pieces(f"{layer}.gate_up"),
                down=self.matrix(f"{layer}.down"),
                down_norm=self.vector(f"{layer}.down_norm"),
                scale=float(self.vector(f"{layer}.scale").prod()),
            )
            if config.layer_embedding:
                layers.add_intake(
                    self.matrix(f"{layer}.intake_gate"),
                    self.matrix(f"{layer}.intake"),
                    self.vector(f"{layer}.intake_norm"),
                )
            if config.experts and layer in config.experts.layers:
                self._add_experts(layers, layer, config)
            if config.delta and layer in config.delta.layers:
                self._add_delta_net(layers, layer, config.delta)
            if complete:
                complete(layers, layer)
        return layers
