"""Qwen3, the dense models."""

from dataclasses import replace

from forerun.models import qwen2
from forerun.models.family import Family
from forerun.models.layers import Layer
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    return Layer(settings.attention(index, qk_norm=True, window=qwen2.window_of(settings, index)), settings.mlp(index))


FAMILY = Family(
    model_types=("qwen3",),
    gguf_architecture="qwen3",
    layer=_layer,
    defaults={**qwen2.FAMILY.defaults, "head_dim": 128},
    vocabulary=replace(qwen2.FAMILY.vocabulary, templates=("qwen3",)),
)
