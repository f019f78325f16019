"""Qwen3, the dense models."""

from forerun.models import qwen2
from forerun.models.family import Family

FAMILY = Family(
    model_types=("qwen3",),
    gguf_architecture="qwen3",
    gguf_pre_tokenizers={"<|im_start|>": "qwen2"},
    qk_norm=True,
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    has_window=qwen2.FAMILY.has_window,
)
