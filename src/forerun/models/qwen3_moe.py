"""Qwen3's mixtures of experts, such as Qwen3-Coder-30B-A3B."""

from forerun.checkpoint.metadata import Metadata
from forerun.models.family import Family


def _has_experts(config: Metadata, layer: int) -> bool:
    dense = config.items("mlp_only_layers", int) if config.get("mlp_only_layers") else []
    return layer not in dense and (layer + 1) % config.size("decoder_sparse_step", 1) == 0


FAMILY = Family(
    model_types=("qwen3_moe",),
    gguf_architecture="qwen3moe",
    gguf_pre_tokenizers={"<|im_start|>": "qwen2"},
    qk_norm=True,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    has_window=lambda config, layer: bool(config.get("use_sliding_window")),
    has_experts=_has_experts,
    expert_width_key="moe_intermediate_size",
    expert_norm_key="norm_topk_prob",
)
