"""Phi-3 and Phi-4-mini. One tensor holds Q, K and V, and another the MLP's gate and up projections."""

from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import Layer
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    rotary, window = settings.rope(partial=True).rotary, settings.window(index, True)
    return Layer(settings.attention(index, rotary=rotary, window=window), settings.mlp(index))


FAMILY = Family(
    model_types=("phi3",),
    gguf_architecture="phi3",
    layer=_layer,
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    gguf=Layout(names={"ffn_up": "mlp.gate_up_proj"}),
    vocabulary=Vocabulary(
        strips_space_after=lambda token: token not in ("<unk>", "<s>", "<|endoftext|>"),  # the tags of a chat do
        templates=("phi3",),
    ),
)
