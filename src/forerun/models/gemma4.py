"""Gemma 4's text models. Layers without a window have wider heads, and the last layers may borrow their keys."""

from collections.abc import Collection
from typing import Any

from forerun.checkpoint.metadata import MAX_HEAD_DIM, MAX_LAYERS, Metadata
from forerun.errors import UnsupportedError
from forerun.models import gemma3, naming
from forerun.models.family import Family

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
}


def _full_heads(text: Metadata, kinds: list[str]) -> dict[str, Any]:
    """How the layers without a window differ."""
    if text.get("per_layer_config") is None:
        kv_heads = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
        return {"head_dim": text.get("global_head_dim", 512)} | ({"num_key_value_heads": kv_heads} if kv_heads else {})
    by_layer = text.within("per_layer_config")
    changes = {key.lstrip("0") or "0": dict(by_layer.within(key).values) for key in by_layer.values}
    full = changes.get(str(len(kinds) - 1), {})
    alike = all(changes.get(str(layer), {}) == (full if kind == _FULL else {}) for layer, kind in enumerate(kinds))
    if not alike or full.keys() - {"head_dim", "num_key_value_heads"}:
        raise UnsupportedError("config.json: a per_layer_config may only give all layers without a window other heads")
    return full


def _text_config(config: Metadata) -> Metadata:
    text = config.within("text_config", config.values)
    text = Metadata({**_DEFAULTS, **text.values}, config.where)
    layers = text.size("num_hidden_layers", most=MAX_LAYERS)
    kinds = [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(layers)]
    kinds = [*(text.items("layer_types", str, layers) if text.get("layer_types") else kinds)[:-1], _FULL]
    changes = {
        "layer_types": kinds,
        "sliding_head_dim": text.get("head_dim"),
        "sliding_num_key_value_heads": text.get("num_key_value_heads"),
        "num_experts_per_tok": text.get("top_k_experts"),
        "use_bidirectional_attention": text.get("use_bidirectional_attention") == "all",  # else among pixels only
    }
    return Metadata({**text.values, **changes, **_full_heads(text, kinds)}, text.where)


def _json_fields(settings: Metadata) -> dict[str, Any]:
    layers, width = settings.size("num_hidden_layers"), settings.size("intermediate_size")
    shared = settings.size("num_kv_shared_layers", 0, layers - 1, least=0)
    shared_width = 2 * width if settings.get("use_double_wide_mlp") else width
    return {
        "attention_scale": 1,
        "window_kv_heads": settings.size("sliding_num_key_value_heads"),
        "shared_layers": shared,
        "keys_as_values": bool(settings.get("attention_k_eq_v")),
        "widths": (width,) * (layers - shared) + (shared_width,) * shared,
        "layer_embedding": settings.size("hidden_size_per_layer_input", 0, MAX_HEAD_DIM, least=0),
    }


def _gguf_settings(settings: Metadata) -> Metadata:
    """What differs between the layers is given as the last one has it, which has no window."""
    layers, changes = settings.size("block_count", most=MAX_LAYERS), dict[str, Any]()
    for key in "feed_forward_length", "attention.head_count_kv":
        values = (
            settings.items(key, int, layers) if isinstance(settings.get(key), list) else [settings.get(key)] * layers
        )
        changes |= {key: values[-1], f"{key}.by_layer": values}
    return Metadata({**settings.values, **changes}, settings.where)


def _gguf_fields(settings: Metadata, tensors: Collection[str]) -> dict[str, Any]:
    layers = settings.size("block_count")
    slides = [bool(flag) for flag in settings.items("attention.sliding_window_pattern", int, layers)]
    if all(slides) or not any(slides):
        settings.refuse("attention.sliding_window_pattern", "a list with both kinds of layer")
    by_kind = {"attention.head_count_kv": settings.get("attention.head_count_kv.by_layer")[slides.index(True)]}
    return {
        "attention_scale": 1,
        "window_kv_heads": Metadata(by_kind, settings.where).size("attention.head_count_kv"),
        "shared_layers": settings.size("attention.shared_kv_layers", 0, layers - 1, least=0),
        "keys_as_values": not any(f"blk.{slides.index(False)}.attn_{part}.weight" in tensors for part in ("v", "qkv")),
        "widths": tuple(settings.get("feed_forward_length.by_layer")),
        "layer_embedding": settings.size("embedding_length_per_layer_input", 0, MAX_HEAD_DIM, least=0),
    }


FAMILY = Family(
    model_types=("gemma4_text", "gemma4"),
    gguf_architecture="gemma4",
    activation="gelu_pytorch_tanh",
    qk_norm=True,
    value_norm=True,
    output_norms=True,
    layer_scales=True,
    mlp_beside_experts=True,
    scaled_embedding=True,
    capped_logits=True,
    window_theta=1e4,
    text_config=_text_config,
    json_fields=_json_fields,
    activation_key="hidden_activation",
    has_window=gemma3.FAMILY.has_window,
    has_experts=lambda config, layer: bool(config.get("enable_moe_block")),
    expert_width_key="moe_intermediate_size",
    safetensors_names={
        **gemma3.FAMILY.safetensors_names,
        "router.proj": naming.ROUTER,
        **{f"experts.{part}_proj": f"{naming.EXPERTS}.{part}_proj" for part in ("gate_up", "down")},
    },
    gguf_settings=_gguf_settings,
    gguf_fields=_gguf_fields,
    gguf_keys=(
        *gemma3.FAMILY.gguf_keys,
        *("feed_forward_length.by_layer", "embedding_length_per_layer_input", "rope.dimension_count_swa"),
        *(f"attention.{key}" for key in ("head_count_kv.by_layer", "shared_kv_layers")),
        *(f"attention.{part}_length_swa" for part in ("key", "value")),
    ),
    gguf_names={
        **gemma3.FAMILY.gguf_names,
        "per_layer_token_embd": naming.LAYER_EMBEDDING,
        "per_layer_model_proj": naming.LAYER_PROJECTION,
        "per_layer_proj_norm": naming.LAYER_PROJECTION_NORM,
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
)
