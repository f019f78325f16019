"""Granite 3, the dense models: Llama's layers with four constant factors."""

from forerun.checkpoint.metadata import Metadata
from forerun.models.family import Family


def _multipliers(settings: Metadata) -> dict[str, float]:
    return {
        "attention_scale": settings.positive("attention_multiplier", 1),
        "embedding_scale": settings.positive("embedding_multiplier", 1),
        "residual_scale": settings.positive("residual_multiplier", 1),
        "logit_scale": 1 / settings.positive("logits_scaling", 1),
    }


FAMILY = Family(
    model_types=("granite",),
    gguf_architecture="granite",
    json_fields=_multipliers,
    defaults={"max_position_embeddings": 2048},
    gguf_keys=("attention.scale", "embedding_scale", "residual_scale", "logit_scale"),
    gguf_switches=("rope.scaling.finetuned",),  # here it says whether there is a RoPE at all
    gguf_interleaved_rotary=True,
)
