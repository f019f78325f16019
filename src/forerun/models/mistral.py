"""Mistral, and the first Ministral. Their GGUF files have Llama's architecture and no window, so are read as Llama."""

from forerun.models.family import Family
from forerun.models.layers import Layer
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    return Layer(settings.attention(index, window=settings.window(index, True)), settings.mlp(index))


FAMILY = Family(
    model_types=("mistral", "ministral", "mistral3"),  # the last also sees, and names its text model's own type
    layer=_layer,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    tuned_gpu_path=True,
)
