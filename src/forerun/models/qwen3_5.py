"""Qwen3.5 and its successors, the dense text models: Gated DeltaNet layers between gated attention."""

from forerun.checkpoint.metadata import Metadata
from forerun.models.family import Family


def _text_config(config: Metadata) -> Metadata:
    return config.within("text_config", config.values)


FAMILY = Family(
    model_types=("qwen3_5_text", "qwen3_5"),
    gguf_architecture="qwen35",
    gguf_pre_tokenizers={"<|im_start|>": "qwen35"},
    qk_norm=True,
    partial_rotary=True,
    gated_attention=True,
    delta_net=True,
    mtp=True,
    text_config=_text_config,
    defaults={
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    },
    gain_offset=1,
    # RoPE's sections are for an image's rows and columns. In a text, all of them count the same position.
    gguf_keys=("rope.dimension_sections", "nextn_predict_layers"),
    gguf_names={"post_attention_norm": "post_attention_layernorm"},
)
