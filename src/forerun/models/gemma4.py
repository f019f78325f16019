"""Gemma 4's text models. Layers without a window have wider heads, and the last layers may borrow their keys."""

from typing import Any

from forerun.checkpoint.metadata import MAX_HEAD_DIM, MAX_LAYERS, Metadata
from forerun.errors import UnsupportedError
from forerun.models import gemma3, naming
from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import Attention, Layer, Mlp
from forerun.models.settings import Settings

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
}
_OWN_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
# The 12B, which takes pictures and sounds without towers. Its text model has neither experts nor layer embeddings.
_UNIFIED = ("gemma4_unified_text", "gemma4_unified")
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024}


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


def _normalised(config: Metadata) -> Metadata:
    values = {**_OWN_DEFAULTS, **config.values}
    if config.get("model_type") in _UNIFIED:
        values = {**_UNIFIED_DEFAULTS, **config.values, "hidden_size_per_layer_input": 0, "enable_moe_block": False}
    text = Metadata(values, config.where)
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


def _attention(settings: Settings, index: int, shares: bool) -> Attention:
    window = settings.window(index, (index + 1) % 6 > 0)
    traits: dict[str, Any] = {"window": window, "scale": 1, "qk_norm": True, "value_norm": True}
    if window:
        head_dim = settings.size("sliding_head_dim", "attention.key_length_swa", settings.head_dim, MAX_HEAD_DIM)
        kv_heads = settings.size_at(index, "sliding_num_key_value_heads", "attention.head_count_kv")
        traits |= {"head_dim": head_dim, "kv_heads": kv_heads, "rotary": settings.window_rotary(1e4, head_dim)}
    has_values = any(f"blk.{index}.attn_{part}.weight" in settings.tensors for part in ("v", "qkv"))
    keys_as_values = not window and settings.flag("attention_k_eq_v", "", settings.is_gguf and not has_values)
    return settings.attention(index, projections="q" if shares else "qk" if keys_as_values else "qkv", **traits)


def _layer(settings: Settings, index: int) -> Layer:
    sharing = settings.size("num_kv_shared_layers", "attention.shared_kv_layers", 0, settings.layers - 1, least=0)
    shares = index >= settings.layers - sharing
    mlp = Mlp(settings.mlp(index).width * (2 if shares and settings.json.get("use_double_wide_mlp") else 1))
    sparse = settings.flag("enable_moe_block", "expert_count", False)
    feed_forward = settings.experts(index, "moe_intermediate_size", shared=mlp, own_norms=True) if sparse else mlp
    return Layer(_attention(settings, index, shares), feed_forward, output_norms=True, scaled=True)


def _whole(settings: Settings) -> dict[str, Any]:
    if not settings.gguf.get("expert_count"):
        settings.ignore("expert_")
    width = settings.size("hidden_size_per_layer_input", "embedding_length_per_layer_input", 0, MAX_HEAD_DIM, least=0)
    return gemma3.FAMILY.whole(settings) | {"layer_embedding": width}


FAMILY = Family(
    model_types=("gemma4_text", "gemma4", *_UNIFIED),
    gguf_architecture="gemma4",
    layer=_layer,
    whole=_whole,
    defaults=_DEFAULTS,
    normalised_config=_normalised,
    vocabulary=Vocabulary(templates=("gemma4",)),
    safetensors=Layout(
        names={
            **gemma3.FAMILY.safetensors.names,
            "router.proj": naming.ROUTER,
            **{f"experts.{part}_proj": f"{naming.EXPERTS}.{part}_proj" for part in ("gate_up", "down")},
        }
    ),
    gguf=Layout(
        names={
            **gemma3.FAMILY.gguf.names,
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
        }
    ),
)
