"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import Layer
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    config = settings.json
    rotates = (index + 1) % config.size("no_rope_layer_interval", 4) > 0
    # Despite the first one's name, a 1 is for a layer that has RoPE.
    for stated, key in (config, "no_rope_layers"), (settings.gguf, "attention.rope_pattern"):
        if stated.get(key) is not None:
            if len(pattern := stated.items(key, int)) < settings.layers:
                stated.refuse(key, f"a list of {settings.layers}")
            rotates = bool(pattern[index])
    window = settings.window(index, not rotates) if config.get("use_sliding_window") else 0
    return Layer(settings.attention(index, rotates=rotates, window=window), settings.mlp(index))


FAMILY = Family(
    model_types=("smollm3",),
    gguf_architecture="smollm3",
    layer=_layer,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
    gguf=Layout(interleaved_rotary=True),
    vocabulary=Vocabulary(
        pre_tokenizers={"<|start_header_id|>": "smaug-bpe"},
        whole_words=True,  # which llama.cpp's converter misses
        templates=("smollm3",),
    ),
)
