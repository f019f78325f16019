"""Granite 3, the dense models: Llama's layers with four constant factors. In GGUF, Granite 4's dense ones too."""

from typing import Any

from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import Attention, Layer
from forerun.models.settings import Settings


def attention(settings: Settings, index: int, *, rotates: bool = True) -> Attention:
    scale = settings.factor(
        "attention_multiplier", "attention.scale", settings.head_dim**-0.5 if settings.is_gguf else 1
    )
    rotates = settings.flag("", "rope.scaling.finetuned", rotates)  # here that key says whether there is a RoPE at all
    return settings.attention(index, scale=scale, rotates=rotates)


def _whole(settings: Settings) -> dict[str, Any]:
    settings.ignore("ssm.", "expert_shared_feed_forward_length")  # Granite 4's files have them, whatever their layers
    return {
        "embedding_scale": settings.factor("embedding_multiplier", "embedding_scale", 1),
        "residual_scale": settings.factor("residual_multiplier", "residual_scale", 1),
        "logit_scale": 1 / settings.factor("logits_scaling", "logit_scale", 1),
    }


FAMILY = Family(
    model_types=("granite",),
    gguf_architecture="granite",
    layer=lambda settings, index: Layer(attention(settings, index), settings.mlp(index)),
    whole=_whole,
    defaults={"max_position_embeddings": 2048},
    safetensors=Layout(
        names={"shared_mlp.input_linear": "mlp.gate_up_proj", "shared_mlp.output_linear": "mlp.down_proj"}
    ),
    gguf=Layout(interleaved_rotary=True),
    vocabulary=Vocabulary(templates=("granite4", "granite3")),
)
