"""Gemma 3's text model, alone or within the model that also sees images."""

from typing import Any

from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import Layer
from forerun.models.naming import DOWN_NORM, OUT_NORM
from forerun.models.settings import Settings

_LAYERS_OF_27B = 62
_GELU = "gelu_pytorch_tanh"


def _layer(settings: Settings, index: int) -> Layer:
    window = settings.window(index, (index + 1) % settings.json.size("sliding_window_pattern", 6) > 0)
    own = settings.window_rotary(1e4, settings.head_dim)
    # The 27B alone does not divide its scores by the root of head_dim, and its GGUF files do not say so.
    unstated = settings.hidden / settings.heads if settings.layers == _LAYERS_OF_27B else settings.head_dim
    scale = settings.factor("query_pre_attn_scalar", "", unstated) ** -0.5
    rotary = own if window else settings.rope().rotary
    attention = settings.attention(index, window=window, rotary=rotary, scale=scale, qk_norm=True)
    return Layer(attention, settings.mlp(index), output_norms=True)


def _whole(settings: Settings) -> dict[str, Any]:
    settings.require("hidden_activation", _GELU)
    cap = settings.factor("final_logit_softcapping", "final_logit_softcapping", 0)
    return {"activation": _GELU, "embedding_scale": settings.hidden**0.5, "logit_cap": cap}


FAMILY = Family(
    model_types=("gemma3_text", "gemma3"),
    gguf_architecture="gemma3",
    layer=_layer,
    whole=_whole,
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    safetensors=Layout(
        # In other families, post_attention_layernorm is the norm before the MLP.
        names={"post_attention_layernorm": OUT_NORM, "pre_feedforward_layernorm": "post_attention_layernorm"},
        gain_offset=1,
    ),
    gguf=Layout(names={"post_attention_norm": OUT_NORM, "post_ffw_norm": DOWN_NORM}),
    vocabulary=Vocabulary(templates=("gemma3",)),
)
