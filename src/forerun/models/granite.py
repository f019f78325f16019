"""Granite 3, the dense models: Llama's layers with four constant factors."""

from forerun.models.family import Family

FAMILY = Family(
    model_types=("granite",),
    gguf_architecture="granite",
    multipliers=True,
    defaults={"max_position_embeddings": 2048},
    gguf_keys=("attention.scale", "embedding_scale", "residual_scale", "logit_scale"),
    gguf_switches=("rope.scaling.finetuned",),  # here it says whether there is a RoPE at all
    gguf_interleaved_rotary=True,
)
