"""Qwen3.5's mixtures of experts, such as the 35B-A3B."""

from dataclasses import replace

from forerun.models import qwen3_5
from forerun.models.layers import Layer, Mlp
from forerun.models.settings import Settings


def shared_expert(settings: Settings) -> Mlp:
    return settings.mlp(0, "shared_expert_intermediate_size", "expert_shared_feed_forward_length")


def _layer(settings: Settings, index: int) -> Layer:
    experts = settings.experts(index, "moe_intermediate_size", shared=shared_expert(settings), gated_shared=True)
    return Layer(qwen3_5.mixer(settings, index, tiled=settings.is_gguf), experts)


FAMILY = replace(
    qwen3_5.FAMILY,
    model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
    gguf_architecture="qwen35moe",
    layer=_layer,
    whole=lambda settings: {"intermediate": shared_expert(settings).width},
    defaults={
        **qwen3_5.FAMILY.defaults,
        "num_key_value_heads": 2,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    safetensors=replace(
        qwen3_5.FAMILY.safetensors,
        names={f"mlp.shared_expert.{part}_proj": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    ),
)
