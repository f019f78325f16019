"""A model's config.json, read as transformers reads it."""

import math
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from forerun.checkpoint.metadata import MAX_CONTEXT, MAX_HEAD_DIM, MAX_LAYERS, Metadata
from forerun.errors import UnsupportedError
from forerun.models.config import MAX_TAPS, DeltaNet, Experts, ModelConfig
from forerun.models.family import Family
from forerun.models.registry import BY_MODEL_TYPE
from forerun.models.rotary import Rotary, yarn_context, yarn_factors, yarn_gain

_CAP = "final_logit_softcapping"
# Options that change the arithmetic, and the one value of each that is implemented.
_FIXED_OPTIONS = {
    "attention_bias": False,
    "mlp_bias": False,
    "attn_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "quantization_config": None,
}


def with_yarn_gain(config: dict[str, Any]) -> dict[str, Any]:
    """`attn_factor` is for vLLM and SGLang, which multiply YaRN's gain by it. transformers takes only the product."""
    config = dict(config)
    for key in "rope_scaling", "rope_parameters":
        rope = Metadata(config[key] if isinstance(config.get(key), dict) else {}, f"config.json: {key}.")
        if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("attn_factor"):
            gain = rope.get("attention_factor", yarn_gain(rope.positive("factor")) * rope.positive("attn_factor"))
            others = {name: value for name, value in rope.values.items() if name != "attn_factor"}
            config[key] = others | {"attention_factor": gain}
    return config


def _family_of(config: dict[str, Any]) -> Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in BY_MODEL_TYPE:
        raise UnsupportedError(
            f"the architecture {name!r} is not supported by the native core, which runs {', '.join(BY_MODEL_TYPE)}"
        )
    return BY_MODEL_TYPE[name]


def parse_config(config: dict[str, Any], family: Family | None = None) -> ModelConfig:
    """A drafter's layers are of a `family` that its model_type need not name."""
    family = family or _family_of(config)
    text = family.text_config(Metadata(config, "config.json: "))
    older = {"num_local_experts": count} if (count := text.get("num_experts")) is not None else {}
    settings = Metadata({**family.defaults, **text.values, **older}, "config.json: ")
    fixed: dict[str, Any] = {**_FIXED_OPTIONS, **family.fixed_options} | ({} if family.capped_logits else {_CAP: None})
    for option, implemented in fixed.items():
        _require(settings, option, implemented)
    if family.activation_key:
        _require(settings, family.activation_key, family.activation)

    hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    head_dim = settings.size("head_dim", hidden // heads, MAX_HEAD_DIM)
    rope, window_rope = _ropes(settings, family)
    rotary, max_context = _rotary(rope, family, head_dim, settings.size("max_position_embeddings", most=MAX_CONTEXT))
    window_rotary, window_head_dim = rotary, settings.size("sliding_head_dim", head_dim, MAX_HEAD_DIM)
    if window_rope:
        window_rotary, max_context = _rotary(window_rope, family, window_head_dim, max_context)
    windows = _windows(settings, family)
    parsed = ModelConfig(
        family=family,
        vocab_size=settings.size("vocab_size"),
        max_context=max_context,
        hidden=hidden,
        intermediate=settings.size("shared_expert_intermediate_size" if family.shared_expert else "intermediate_size"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=head_dim,
        epsilon=settings.positive("rms_norm_eps", 1e-6),
        tied_head=bool(settings.get("tie_word_embeddings")),
        attention_scale=(settings.positive(family.score_divisor_key) if family.score_divisor_key else head_dim) ** -0.5,
        windows=windows,
        rotary=rotary,
        window_rotary=window_rotary,
        embedding_scale=hidden**0.5 if family.scaled_embedding else 1,
        logit_cap=settings.positive(_CAP) if settings.get(_CAP) else 0,
        window_head_dim=window_head_dim,
        experts=_experts(settings, family, len(windows)),
        delta=_delta_net(settings, len(windows)) if family.delta_net else None,
    )
    return replace(parsed, **family.json_fields(settings))


def _experts(settings: Metadata, family: Family, layers: int) -> Experts | None:
    sparse = tuple(layer for layer in range(layers) if family.has_experts and family.has_experts(settings, layer))
    if not sparse:
        return None
    return Experts(
        count=settings.size("num_local_experts"),
        used=settings.size("num_experts_per_tok"),
        width=settings.size(family.expert_width_key),
        normalised=not family.expert_norm_key or bool(settings.get(family.expert_norm_key)),
        layers=sparse,
    )


def _delta_net(settings: Metadata, layers: int) -> DeltaNet:
    if settings.get("layer_types") is None:
        recurrent = [(layer + 1) % settings.size("full_attention_interval", 4) > 0 for layer in range(layers)]
    else:
        recurrent = _layers_of_type(settings, "linear_attention", layers)
    return DeltaNet(
        key_heads=settings.size("linear_num_key_heads", 16, MAX_HEAD_DIM),
        value_heads=settings.size("linear_num_value_heads", 32, MAX_HEAD_DIM),
        key_dim=settings.size("linear_key_head_dim", 128, MAX_HEAD_DIM),
        value_dim=settings.size("linear_value_head_dim", 128, MAX_HEAD_DIM),
        taps=settings.size("linear_conv_kernel_dim", 4, MAX_TAPS),
        tiled=False,
        layers=tuple(compress(range(layers), recurrent)),
    )


def _layers_of_type(settings: Metadata, wanted: str, layers: int) -> list[bool]:
    """All others must have full attention."""
    kinds = settings.items("layer_types", str, layers)
    if other := set(kinds) - {"full_attention", wanted}:
        raise UnsupportedError(f"config.json: {min(other)!r} among the layer_types is not supported")
    return [kind == wanted for kind in kinds]


def _require(settings: Metadata, option: str, implemented: object) -> None:
    if settings.get(option, implemented) != implemented:
        raise UnsupportedError(f"config.json: the option {option} is only supported as {implemented!r}")


def _windows(settings: Metadata, family: Family) -> tuple[int, ...]:
    layers = settings.size("num_hidden_layers", most=MAX_LAYERS)
    if not family.has_window:
        _require(settings, "sliding_window", None)
    if not family.has_window or settings.get("sliding_window") is None:
        return (0,) * layers
    slides = [family.has_window(settings, layer) for layer in range(layers)]
    if settings.get("layer_types") is not None:
        slides = _layers_of_type(settings, "sliding_attention", layers)
    return tuple(settings.size("sliding_window", most=MAX_CONTEXT) if slide else 0 for slide in slides)


def _ropes(settings: Metadata, family: Family) -> tuple[Metadata, Metadata | None]:
    """The rotary parameters, and those of layers with a window if they have their own. Old configs hold them flat."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    spread = {name: settings.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    original = {name: value for name in ["original_max_position_embeddings"] if (value := settings.get(name))}
    rope = settings.within(key, spread)
    if not family.window_theta:
        return Metadata({**rope.values, **original}, rope.where), None
    by_kind = settings.within("rope_parameters")
    window = by_kind.within(
        "sliding_attention", {"rope_theta": settings.get("rope_local_base_freq", family.window_theta)}
    )
    full = by_kind.within("full_attention", spread)
    return settings.within("rope_scaling", full.values) if key == "rope_scaling" else full, window


def _rotary(rope: Metadata, family: Family, head_dim: int, max_context: int) -> tuple[Rotary, int]:
    """Also the longest context in which it holds."""
    kind, theta = rope.get("rope_type", rope.get("type", "default")), rope.positive("rope_theta", 10000)
    if kind == "proportional":  # the slowest pairs stand still
        turning = int(rope.positive("partial_rotary_factor", 1) * head_dim // 2)
        frequencies = Rotary.of(theta, head_dim).slowed(rope.positive("factor", 1)).frequencies
        return Rotary(tuple(pace * (pair < turning) for pair, pace in enumerate(frequencies))), max_context
    if not family.partial_rotary:
        _require(rope, "partial_rotary_factor", 1)
    width = int(head_dim * rope.positive("partial_rotary_factor", 1))
    if not 0 < width <= head_dim or (width < head_dim and width % 2):
        rope.refuse("partial_rotary_factor", "a share of a head that is an even number of values")
    rotary = Rotary.of(theta, width)
    match kind:
        case "default":
            return rotary, max_context
        case "linear":
            return rotary.slowed(rope.positive("factor")), max_context
        case "llama3":
            turns = np.multiply(rotary.frequencies, rope.positive("original_max_position_embeddings") / (2 * math.pi))
            kept = np.interp(turns, [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")], [0, 1])
            return rotary.slowed(1 / (kept + (1 - kept) / rope.positive("factor"))), max_context
        case "yarn":
            original = rope.size("original_max_position_embeddings", max_context, MAX_CONTEXT)
            stretch = rope.positive("factor", max_context / original)
            gain = yarn_gain(stretch)
            if rope.get("mscale") and rope.get("mscale_all_dim"):
                gain = yarn_gain(stretch, rope.positive("mscale")) / yarn_gain(stretch, rope.positive("mscale_all_dim"))
            slowing = yarn_factors(rope, theta, width, stretch, original)
            reach = yarn_context(max_context, original, stretch)
            return rotary.slowed(slowing, rope.positive("attention_factor", gain)), reach
        case "longrope" | "su":
            # Past its original context it changes the factors of every position, those in the cache too.
            original = rope.size("original_max_position_embeddings", most=MAX_CONTEXT, least=2)
            stretch = max(1, rope.positive("factor", max_context / original))
            gain = rope.positive("attention_factor", math.sqrt(1 + math.log(stretch, original)))
            factors = rope.items("short_factor", int | float, len(rotary.frequencies))
            return rotary.slowed(factors, gain), min(max_context, original)
        case other:
            raise UnsupportedError(f"config.json: the rope_type {other!r} is not supported")
