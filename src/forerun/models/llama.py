"""Llama 2 and 3, and the many models that share their layers, such as SmolLM2 and MiniCPM5."""

from forerun.models.family import Family, Layout, Vocabulary

FAMILY = Family(
    model_types=("llama",),
    gguf_architecture="llama",
    defaults={"max_position_embeddings": 2048},
    gguf=Layout(interleaved_rotary=True),
    vocabulary=Vocabulary(
        pre_tokenizers={"<|start_header_id|>": "llama-bpe"},
        templates=("minicpm5", "llama3", "chatml", "mistral", "mistral_nemo"),
    ),
    tuned_gpu_path=True,
)
