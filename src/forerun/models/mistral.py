"""Mistral. Its GGUF files have Llama's architecture and no window, so they are read as Llama."""

from forerun.models.family import Family

FAMILY = Family(
    model_types=("mistral",),
    tuned_gpu_path=True,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    has_window=lambda config, layer: True,
)
