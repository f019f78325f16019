"""Llama 2 and 3, and the many models that share their layers, such as SmolLM2."""

from forerun.models.family import Family

FAMILY = Family(
    model_types=("llama",),
    gguf_architecture="llama",
    gguf_pre_tokenizers={"<|start_header_id|>": "llama-bpe"},
    tuned_gpu_path=True,
    defaults={"max_position_embeddings": 2048},
    gguf_interleaved_rotary=True,
)
