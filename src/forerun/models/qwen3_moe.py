"""Qwen3's mixtures of experts, such as Qwen3-Coder-30B-A3B."""

from typing import Any

from forerun.models import qwen3
from forerun.models.family import Family
from forerun.models.layers import Experts, Layer, Mlp
from forerun.models.settings import Settings


def feed_forward(settings: Settings, index: int, **traits: Any) -> Experts | Mlp:
    config = settings.json
    dense = config.items("mlp_only_layers", int) if config.get("mlp_only_layers") else []
    if index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
        return settings.mlp(index)
    normalised = settings.flag("norm_topk_prob", "expert_weights_norm", settings.is_gguf)
    return settings.experts(index, "moe_intermediate_size", normalised=normalised, **traits)


def _layer(settings: Settings, index: int) -> Layer:
    window = settings.window(index, bool(settings.json.get("use_sliding_window")))
    return Layer(settings.attention(index, qk_norm=True, window=window), feed_forward(settings, index))


FAMILY = Family(
    model_types=("qwen3_moe",),
    gguf_architecture="qwen3moe",
    layer=_layer,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    vocabulary=qwen3.FAMILY.vocabulary,
)
