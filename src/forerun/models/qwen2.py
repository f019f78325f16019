"""Qwen2 and Qwen2.5."""

from forerun.models.family import Family, Vocabulary
from forerun.models.layers import Layer
from forerun.models.settings import Settings


def window_of(settings: Settings, index: int) -> int:
    slides = settings.json.get("use_sliding_window") and index >= settings.json.size("max_window_layers", 28, least=0)
    return settings.window(index, bool(slides))


def _layer(settings: Settings, index: int) -> Layer:
    return Layer(settings.attention(index, qkv_bias=True, window=window_of(settings, index)), settings.mlp(index))


FAMILY = Family(
    model_types=("qwen2",),
    gguf_architecture="qwen2",
    layer=_layer,
    defaults={"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    vocabulary=Vocabulary(pre_tokenizers={"<|im_start|>": "qwen2"}, templates=("qwen2",)),
    tuned_gpu_path=True,
)
