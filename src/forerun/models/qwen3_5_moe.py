"""Qwen3.5's mixtures of experts, such as the 35B-A3B."""

from dataclasses import replace

from forerun.models import qwen3_5

FAMILY = replace(
    qwen3_5.FAMILY,
    model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
    gguf_architecture="qwen35moe",
    shared_expert=True,
    defaults={
        **qwen3_5.FAMILY.defaults,
        "num_key_value_heads": 2,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    has_experts=lambda config, layer: True,
    expert_width_key="moe_intermediate_size",
    gguf_keys=(*qwen3_5.FAMILY.gguf_keys, "expert_shared_feed_forward_length"),
)
