"""Ministral 3 and Devstral 2, whose queries grow with their position. In GGUF, also Mistral Small 3 and Devstral."""

from dataclasses import replace

from forerun.checkpoint.metadata import MAX_CONTEXT
from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import Layer
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    rotary, _, parameters = settings.rope()
    if parameters.get(growth := settings.key("llama_4_scaling_beta", "attention.temperature_scale")):
        period = settings.key("original_max_position_embeddings", "rope.scaling.original_context_length")
        rotary = replace(
            rotary, query_growth=parameters.positive(growth), period=parameters.size(period, most=MAX_CONTEXT)
        )
    return Layer(settings.attention(index, rotary=rotary, window=settings.window(index, True)), settings.mlp(index))


FAMILY = Family(
    model_types=("ministral3",),
    gguf_architecture="mistral3",
    layer=_layer,
    defaults={
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    gguf=Layout(interleaved_rotary=True),
    vocabulary=Vocabulary(pre_tokenizers={"[INST]": "tekken"}, templates=("mistral",)),
)
