"""OpenAI's gpt-oss: experts with biases, attention sinks, and a short window in every other layer."""

from typing import Any

from forerun.checkpoint import views
from forerun.models.config import ModelConfig
from forerun.models.family import ByName, Family, Layout, Vocabulary
from forerun.models.layers import Layer
from forerun.models.naming import EXPERTS, ROUTER
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    window = settings.window(index, index % 2 == 0)
    attention = settings.attention(index, window=window, qkv_bias=True, out_bias=True, sinks=True)
    return Layer(attention, settings.experts(index, biases=True))


def _whole(settings: Settings) -> dict[str, Any]:
    for option, implemented in {"attention_bias": True, "swiglu_limit": 7, "swiglu_alpha": 1.702}.items():
        settings.require(option, implemented)
    return {"activation": "clamped_swiglu"}


def _rearranged(by_name: ByName, config: ModelConfig) -> ByName:
    """Its safetensors hold the experts as MXFP4 or transposed, with the gate's and the up's outputs in turn."""
    for within in (f"model.layers.{index}.{EXPERTS}." for index in range(len(config.layers))):
        for stored, parts in ("gate_up", ("gate", "up")), ("down", ("down",)):
            whole, blocks, scales, bias = (
                by_name.pop(f"{within}{stored}_proj{ending}.weight", None)
                for ending in ("", "_blocks", "_scales", "_bias")
            )
            stack = views.mxfp4(blocks, scales) if blocks and scales else whole and views.transposed(whole)
            for first, part in enumerate(parts):
                if stack:
                    by_name[f"{within}{part}_proj.weight"] = views.every_nth_row(stack, len(parts), first)
                if bias:
                    by_name[f"{within}{part}_proj.bias"] = views.flat(bias, len(parts), first)
    return by_name


FAMILY = Family(
    model_types=("gpt_oss",),
    gguf_architecture="gpt-oss",
    layer=_layer,
    whole=_whole,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    safetensors=Layout(names={"mlp.router": ROUTER}, rearranged=_rearranged, transposed_experts=True),
    gguf_defaults={"rope.scaling.yarn_truncate": False},  # the first files do not say so
    gguf=Layout(names={"post_attention_norm": "post_attention_layernorm", "attn_sinks": "self_attn.sinks"}),
    vocabulary=Vocabulary(pre_tokenizers={"<|return|>": "gpt-4o"}, templates=("gpt_oss",)),
)
