"""Phi-3. One tensor holds Q, K and V, and another the MLP's gate and up projections."""

from forerun.models.family import Family

FAMILY = Family(
    model_types=("phi3",),
    gguf_architecture="phi3",
    partial_rotary=True,
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    has_window=lambda config, layer: True,
    gguf_keys=("attention.sliding_window",),
    gguf_names={"ffn_up": "mlp.gate_up_proj"},
    gguf_strips_space_after=lambda token: token not in ("<unk>", "<s>", "<|endoftext|>"),  # the tags of a chat do
)
