"""Packed parts, and how they are handed to the core."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._native import Activation, Format, Projects, RecurrentKind
from forerun.backends.native.parts import Part, Vector
from forerun.core.protocols import Feed
from forerun.core.sampling import Floats
from forerun.models.config import ModelConfig
from forerun.models.layers import Attention, DeltaNet, Experts, Mamba, Recurrence, ShortConvolution

_ACTIVATIONS = {
    "silu": Activation.silu,
    "gelu_pytorch_tanh": Activation.gelu_tanh,
    "clamped_swiglu": Activation.clamped_swiglu,
}
_PROJECTS = {"q": Projects.queries, "qk": Projects.keys, "qkv": Projects.values}
_RECURRENT_KINDS = {
    DeltaNet: RecurrentKind.delta_net,
    Mamba: RecurrentKind.mamba,
    ShortConvolution: RecurrentKind.convolution,
}


class PackedAdapter(NamedTuple):
    """As the core's Adapter."""

    down: NDArray[np.uint8]
    up: NDArray[np.uint8]
    firsts: NDArray[np.int32]


def _attention_shape(config: ModelConfig, *, sliding: bool) -> _native.AttentionShape:
    attention = config.attention_kinds.get(sliding, config.attention)
    rotary = attention.rotary
    return _native.AttentionShape(
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        window=attention.window * sliding,
        frequencies=rotary.frequencies,
        gain=rotary.gain,
        long_frequencies=rotary.long_frequencies,
        query_growth=rotary.query_growth,
        period=rotary.period,
    )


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
        self.matrices = {name: part for name, part in parts.items() if isinstance(part, Part)}
        self.adapters: Mapping[str, PackedAdapter] = {}  # by part. `matrix` is without them, as drafters need it
        self.types = sorted({part.stored for part in self.matrices.values()})
        self.quantised = any(part.format.value >= Format.q8.value for part in self.matrices.values())
        self.usual_cache_type = "f16" if self.quantised else "f32"

    def __contains__(self, name: str) -> bool:
        return name in self._parts

    def part(self, name: str) -> Part:
        return self.matrices[name]

    def gains(self, name: str) -> Floats:
        return self._packed[name][self.part(name).matrix_bytes :].view(np.float32)

    def matrix(self, name: str) -> _native.PackedMatrix:
        part = self.part(name)
        return _native.PackedMatrix(self._packed[name][: part.matrix_bytes], part.format, part.outputs, part.inputs)

    def adapted(self, name: str, part: str = "") -> _native.PackedMatrix:
        """With the adapter of that name, if there is one. `part` is the matrix's, if it has another name."""
        matrix = self.matrix(part or name)
        return matrix.adapted(*self.adapters[name]) if name in self.adapters else matrix

    def _pieces(self, name: str) -> list[_native.PackedMatrix]:
        return [self.adapted(piece) for piece in (name, f"{name}.1", f"{name}.2", f"{name}.3") if piece in self._parts]

    def vector(self, name: str) -> Floats:
        return self._packed.get(name, np.empty(0, np.uint8)).view(np.float32)

    def _add_experts(self, layers: _native.Layers, layer: int, experts: Experts, hidden: int) -> None:
        scales = self.vector(f"{layer}.expert_scales") if experts.own_norms else np.ones(experts.count, np.float32)
        layers.add_router(
            norm=self.gains(f"{layer}.router") * np.float32(hidden**-0.5 if experts.own_norms else 1),
            matrix=self.adapted(f"{layer}.router"),
            used=experts.used,
            normalised=experts.normalised,
            sigmoid=experts.sigmoid,
            bias=self.vector(f"{layer}.router_bias"),
            scales=scales * np.float32(experts.scale),
            gate_bias=self.vector(f"{layer}.gate_bias"),
            up_bias=self.vector(f"{layer}.up_bias"),
            down_bias=self.vector(f"{layer}.down_bias"),
            out_norm=self.vector(f"{layer}.experts_norm"),
        )
        if f"{layer}.shared_down" in self:
            layers.add_shared_expert(
                logit=self.adapted(f"{layer}.shared_logit") if f"{layer}.shared_logit" in self else None,
                norm=self.gains(f"{layer}.shared_gate_up"),
                gate_up=self._pieces(f"{layer}.shared_gate_up"),
                down=self.adapted(f"{layer}.shared_down"),
                out_norm=self.vector(f"{layer}.shared_norm"),
            )

    def _add_recurrence(self, layers: _native.Layers, layer: int, mixer: Recurrence) -> None:
        layers.add_recurrence(
            kind=_RECURRENT_KINDS[type(mixer)],
            key_heads=mixer.key_heads,
            value_heads=mixer.value_heads,
            key_dim=mixer.key_dim,
            value_dim=mixer.value_dim,
            taps=mixer.taps,
            tiled=mixer.tiled,
            convolution=self.vector(f"{layer}.convolution"),
            rates=self.vector(f"{layer}.rates"),
            step_bias=self.vector(f"{layer}.step_bias"),
            norm=self.vector(f"{layer}.head_norm"),
            convolution_bias=self.vector(f"{layer}.convolution_bias"),
            skips=self.vector(f"{layer}.skips"),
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
            heads=config.attention.heads,
            max_context=config.max_context,
            epsilon=config.epsilon,
            attention_scale=config.attention.scale,
            residual_scale=config.residual_scale,
            gated_attention=config.attention.gated,
            activation=_ACTIVATIONS[config.activation],
            value_norm=config.attention.value_norm,
            full=_attention_shape(config, sliding=False),
            sliding=_attention_shape(config, sliding=True),
            cache_type=_native.CacheType[cache_type or self.usual_cache_type],
        )
        if config.layer_embedding:
            layers.add_embeddings(
                self.adapted("layer_embedding"), self.adapted("layer_projection"), self.vector("layer_projection_norm")
            )
        for layer, spec in enumerate(config.layers):
            attention = spec.mixer if isinstance(spec.mixer, Attention) else None
            layers.add(
                attention_norm=self.gains(f"{layer}.qkv"),
                qkv=self._pieces(f"{layer}.qkv"),
                qkv_bias=self.vector(f"{layer}.qkv_bias"),
                query_norm=self.vector(f"{layer}.query_norm"),
                key_norm=self.vector(f"{layer}.key_norm"),
                projects=_PROJECTS[attention.projections if attention else "qkv"],
                sliding=bool(attention and attention.window),
                rotates=bool(attention and attention.rotates),
                sinks=self.vector(f"{layer}.sinks"),
                out_bias=self.vector(f"{layer}.out_bias"),
                out=self.adapted(f"{layer}.out"),
                out_norm=self.vector(f"{layer}.out_norm"),
                mlp_norm=self.gains(f"{layer}.gate_up"),
                gate_up=self._pieces(f"{layer}.gate_up"),
                down=self.adapted(f"{layer}.down"),
                down_norm=self.vector(f"{layer}.down_norm"),
                scale=float(self.vector(f"{layer}.scale").prod()),
            )
            if config.layer_embedding:
                layers.add_intake(
                    self.adapted(f"{layer}.intake_gate"),
                    self.adapted(f"{layer}.intake"),
                    self.vector(f"{layer}.intake_norm"),
                )
            if isinstance(spec.feed_forward, Experts):
                self._add_experts(layers, layer, spec.feed_forward, config.hidden)
            if isinstance(spec.mixer, Recurrence):
                self._add_recurrence(layers, layer, spec.mixer)
            if complete:
                complete(layers, layer)
        return layers
