"""A model's shape, from the header of its GGUF file."""

import reprlib
from dataclasses import replace
from itertools import compress

from forerun.checkpoint.metadata import MAX_CONTEXT, MAX_HEAD_DIM, MAX_LAYERS, Metadata
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError
from forerun.models.config import MAX_TAPS, DeltaNet, Experts, ModelConfig
from forerun.models.family import Family
from forerun.models.registry import BY_GGUF_ARCHITECTURE
from forerun.models.rotary import Rotary, yarn_context, yarn_factors, yarn_gain

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
# Any other setting of the architecture changes the arithmetic, unless it is zero.
_KNOWN = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size", "attention.causal"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length")),
    *(f"rope.{key}" for key in ("dimension_count", "freq_base", "scale_linear")),
    *(f"rope.scaling.{key}" for key in ("type", "factor", "attn_factor", "original_context_length", "finetuned")),
    *(f"rope.scaling.yarn_{key}" for key in ("attn_factor", "beta_fast", "beta_slow", "truncate")),
    "attention.layer_norm_rms_epsilon",
}
_OF_EXPERTS = {"expert_count", "expert_used_count", "expert_feed_forward_length"}
_RECURRENT = "attention.recurrent_layers"
_OF_DELTA_NET = {
    *(f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size")),
    *(_RECURRENT, "full_attention_interval"),
}


def gguf_config(header: Metadata, tensors: Tensors) -> ModelConfig:
    name = header.text("general.architecture")
    if name in ("dflash", "eagle3", "gemma4-assistant"):
        raise ModelError(f"{header.where}it is a drafter, and runs only beside its model; give it with --heads")
    if name not in BY_GGUF_ARCHITECTURE:
        known = ", ".join(BY_GGUF_ARCHITECTURE)
        raise ModelError(f"{header.where}the architecture {reprlib.repr(name)} is not supported; {known} are")
    if header.get("general.type", "model") != "model":
        header.refuse("general.type", "'model'")
    family = BY_GGUF_ARCHITECTURE[name]
    embedding = tensors.by_name.get("token_embd.weight")
    if not embedding:
        raise ModelError("the weights lack the tensor token_embd.weight")
    settings = header.under(f"{name}.")
    vocab_size = Metadata({"vocab_size": embedding.shape[0]}, settings.where).size("vocab_size")
    if len(header.items("tokenizer.ggml.tokens", str)) > vocab_size + bool(family.gguf_unread):  # an image's token
        header.refuse("tokenizer.ggml.tokens", f"at most {vocab_size}, as the embedding has no more rows")
    return layers_from_gguf(family, settings, tensors, vocab_size)


def layers_from_gguf(family: Family, settings: Metadata, tensors: Tensors, vocab_size: int) -> ModelConfig:
    """`settings` are the keys of the file's architecture."""
    settings = family.gguf_settings(settings)
    if settings.get("rope.scaling.type", "none") not in ("none", "linear", "yarn", "longrope"):
        settings.refuse("rope.scaling.type", "none, linear, yarn or longrope")
    for key in "attention.causal", *family.gguf_switches:
        if not settings.get(key, True):
            settings.refuse(key, "true")
    understood = _KNOWN.union(
        family.gguf_keys, _OF_EXPERTS if family.has_experts else (), _OF_DELTA_NET if family.delta_net else ()
    )
    for key in sorted(settings.values.keys() - understood):
        if settings.get(key):
            raise ModelError(f"{settings.where}{key} is not supported")

    hidden, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_dim = settings.size("attention.key_length", hidden // heads, MAX_HEAD_DIM)
    settings.size("attention.value_length", head_dim, most=head_dim, least=head_dim)
    blocks = settings.size("block_count", most=MAX_LAYERS)
    layers = blocks - settings.size("nextn_predict_layers", 0, blocks - 1, least=0)
    width = "expert_shared_feed_forward_length" if family.shared_expert else "feed_forward_length"
    rotary, max_context = _rotary(settings, tensors, family, head_dim)
    window_rotary, window_head_dim = rotary, settings.size("attention.key_length_swa", head_dim, MAX_HEAD_DIM)
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        settings.size(key, window_head_dim, most=window_head_dim, least=window_head_dim)
    if family.window_theta:
        window_rotary = Rotary.of(settings.positive("rope.freq_base_swa", family.window_theta), window_head_dim)
    sparse = family.has_experts and (settings.get("expert_count") or not family.mlp_beside_experts)
    parsed = ModelConfig(
        family=family,
        vocab_size=vocab_size,
        max_context=max_context,
        hidden=hidden,
        intermediate=settings.size(width),
        heads=heads,
        kv_heads=settings.size("attention.head_count_kv", heads),
        head_dim=head_dim,
        epsilon=settings.positive("attention.layer_norm_rms_epsilon"),
        tied_head="output.weight" not in tensors.by_name,
        attention_scale=_factor(settings, "attention.scale", (family.gguf_score_divisor(settings) or head_dim) ** -0.5),
        windows=_windows(settings, family, layers),
        rotary=rotary,
        window_rotary=window_rotary,
        embedding_scale=_factor(settings, "embedding_scale", hidden**0.5 if family.scaled_embedding else 1),
        residual_scale=_factor(settings, "residual_scale", 1),
        logit_scale=1 / _factor(settings, "logit_scale", 1),
        logit_cap=_factor(settings, "final_logit_softcapping", 0),
        window_head_dim=window_head_dim,
        experts=_experts(settings, layers) if sparse else None,
        delta=_delta_net(settings, layers, blocks) if family.delta_net else None,
        mtp_layers=blocks - layers,
    )
    return replace(parsed, **family.gguf_fields(settings, tensors.by_name))


def _factor(settings: Metadata, key: str, default: float) -> float:
    """A zero stands for none."""
    return settings.positive(key) if settings.get(key) else default


def _experts(settings: Metadata, layers: int) -> Experts:
    return Experts(
        count=settings.size("expert_count"),
        used=settings.size("expert_used_count"),
        width=settings.size("expert_feed_forward_length", settings.get("feed_forward_length")),
        normalised=True,
        layers=tuple(range(layers)),
    )


def _delta_net(settings: Metadata, layers: int, blocks: int) -> DeltaNet:
    if settings.get(_RECURRENT) is None:
        recurrent = [(layer + 1) % settings.size("full_attention_interval", 4) > 0 for layer in range(layers)]
    else:
        recurrent = settings.items(_RECURRENT, int, blocks)
    value_heads = settings.size("ssm.time_step_rank", most=MAX_HEAD_DIM)
    return DeltaNet(
        key_heads=settings.size("ssm.group_count", most=MAX_HEAD_DIM),
        value_heads=value_heads,
        key_dim=settings.size("ssm.state_size", most=MAX_HEAD_DIM),
        value_dim=settings.size("ssm.inner_size", most=value_heads * MAX_HEAD_DIM, least=value_heads) // value_heads,
        taps=settings.size("ssm.conv_kernel", most=MAX_TAPS),
        tiled=True,
        layers=tuple(compress(range(layers), recurrent)),
    )


def _windows(settings: Metadata, family: Family, layers: int) -> tuple[int, ...]:
    window = settings.size(_WINDOW, 0, MAX_CONTEXT, least=0)
    if isinstance(settings.get(_PATTERN), list):
        return tuple(window if slides else 0 for slides in settings.items(_PATTERN, int, layers))
    period = settings.size(_PATTERN, family.gguf_window_pattern, least=0)
    return tuple(0 if period and (layer + 1) % period == 0 else window for layer in range(layers))


def _rotary(settings: Metadata, tensors: Tensors, family: Family, head_dim: int) -> tuple[Rotary, int]:
    """Also the longest context in which it holds."""
    width = settings.size("rope.dimension_count", head_dim, head_dim, least=2 if family.partial_rotary else head_dim)
    if width % 2:
        settings.refuse("rope.dimension_count", "even")
    factor = "rope.scaling.factor" if settings.get("rope.scaling.factor") else "rope.scale_linear"
    scaled = settings.get(factor) and settings.get("rope.scaling.type") != "none"
    theta, stretch = settings.positive("rope.freq_base", 10000), settings.positive(factor) if scaled else 1
    gain, max_context = (
        settings.positive("rope.scaling.attn_factor", 1),
        settings.size("context_length", most=MAX_CONTEXT),
    )
    rotary = Rotary.of(theta, width).slowed(stretch, gain)
    if settings.get("rope.scaling.type") == "yarn":
        yarn = settings.under("rope.scaling.yarn_")
        original = settings.size("rope.scaling.original_context_length", max_context, MAX_CONTEXT)
        factors = yarn_factors(yarn, theta, width, stretch, original)
        # The converter writes here either a config's attention_factor, which is the gain, or its attn_factor, which
        # multiplies the usual gain. Only the second is known to be 1 or less.
        stated = yarn.positive("attn_factor", 1)
        rotary = Rotary.of(theta, width).slowed(factors, gain * stated * (yarn_gain(stretch) if stated <= 1 else 1))
        max_context = yarn_context(max_context, original, stretch)
    if "rope_freqs.weight" in tensors.by_name:  # the rope_type llama3, as factors
        return rotary.slowed(tensors.vector("rope_freqs.weight", width // 2)), max_context
    if "rope_factors_short.weight" in tensors.by_name:  # LongRoPE, within its original context
        original = settings.size("rope.scaling.original_context_length", most=MAX_CONTEXT)
        return rotary.slowed(tensors.vector("rope_factors_short.weight", width // 2)), min(max_context, original)
    return rotary, max_context
