"""Gemma 3's text model, alone or within the model that also sees images."""

from forerun.checkpoint.metadata import Metadata
from forerun.models.family import Family
from forerun.models.naming import DOWN_NORM, OUT_NORM

_LAYERS_OF_27B = 62
_STRETCHED_CONTEXT = 131072
_TEMPLATE = """{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' %}
{%- for message in messages[1 if system is defined else 0:] %}<start_of_turn>
{{- 'model' if message.role == 'assistant' else 'user' }}
{{ system ~ '\\n\\n' if loop.first and system }}{{ message.content | trim }}<end_of_turn>
{% endfor %}{{ '<start_of_turn>model\\n' if add_generation_prompt }}"""


def _text_config(config: Metadata) -> Metadata:
    return config.within("text_config", config.values) if config.get("model_type") == "gemma3" else config


def _gguf_settings(header: Metadata) -> Metadata:
    """Ollama's files have keys of their own, hold the vision tower too, and leave out what its code knows."""
    values = {key: value for key, value in header.values.items() if not key.startswith(("vision.", "mm."))}
    known = {
        "rope.freq_base": values.pop("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": values.pop("rope.local.freq_base", None),
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    # Ollama's converter once wrote Gemma 2's cap for the 1B. It renamed this key when it stopped that.
    if header.get("rope.global.freq_base"):
        values.pop("final_logit_softcapping", None)
    if header.get("context_length") == _STRETCHED_CONTEXT and "rope.freq_base" not in values:
        known |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return Metadata(known | values, header.where)


def _gguf_score_divisor(header: Metadata) -> float | None:
    """The 27B alone does not use head_dim, and its files do not say so."""
    if header.size("block_count") != _LAYERS_OF_27B:
        return None
    return header.size("embedding_length") / header.size("attention.head_count")


FAMILY = Family(
    model_types=("gemma3_text", "gemma3"),
    gguf_architecture="gemma3",
    activation="gelu_pytorch_tanh",
    qk_norm=True,
    output_norms=True,
    scaled_embedding=True,
    window_theta=1e4,
    text_config=_text_config,
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    },
    activation_key="hidden_activation",
    has_window=lambda config, layer: (layer + 1) % config.size("sliding_window_pattern", 6) > 0,
    score_divisor_key="query_pre_attn_scalar",
    # In other families, post_attention_layernorm is the norm before the MLP.
    safetensors_names={"post_attention_layernorm": OUT_NORM, "pre_feedforward_layernorm": "post_attention_layernorm"},
    gain_offset=1,
    gguf_keys=(
        "attention.sliding_window",
        "attention.sliding_window_pattern",
        "rope.freq_base_swa",
        "final_logit_softcapping",
    ),
    gguf_settings=_gguf_settings,
    gguf_unread=("v.", "mm."),
    gguf_template=_TEMPLATE,
    gguf_window_pattern=6,
    gguf_score_divisor=_gguf_score_divisor,
    gguf_names={"post_attention_norm": OUT_NORM, "post_ffw_norm": DOWN_NORM},
)
