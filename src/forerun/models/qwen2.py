"""Qwen2 and Qwen2.5."""

from forerun.checkpoint.metadata import Metadata
from forerun.models.family import Family


def _has_window(config: Metadata, layer: int) -> bool:
    return bool(config.get("use_sliding_window")) and layer >= config.size("max_window_layers", 28, least=0)


FAMILY = Family(
    model_types=("qwen2",),
    gguf_architecture="qwen2",
    gguf_pre_tokenizers={"<|im_start|>": "qwen2"},
    qkv_bias=True,
    tuned_gpu_path=True,
    defaults={"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    has_window=_has_window,
)
