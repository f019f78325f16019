"""Liquid's LFM2 and its successors, the dense text models: gated short convolutions between attention."""

from forerun.checkpoint.metadata import Metadata
from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import MAX_TAPS, RECURRENT, Attention, Layer, ShortConvolution
from forerun.models.settings import Settings

MLP_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_CONVOLUTION = {"conv": "conv1d", "in_proj": "in_proj", "out_proj": "out_proj"}


def mixer(settings: Settings, index: int) -> Attention | ShortConvolution:
    listed = settings.json.get("full_attn_idxs") is not None
    if not settings.is_recurrent(index, listed and index not in settings.json.items("full_attn_idxs", int)):
        window = settings.window(index, True) if settings.is_gguf else 0
        return settings.attention(index, qk_norm=True, window=window)
    settings.require("conv_bias", False)
    return ShortConvolution.of(settings.hidden, settings.size("conv_L_cache", "shortconv.l_cache", most=MAX_TAPS))


def with_usual_keys(config: Metadata) -> Metadata:
    tied = config.get("tie_embedding", config.get("tie_word_embeddings"))
    return Metadata(
        {**config.values, "rms_norm_eps": config.positive("norm_eps"), "tie_word_embeddings": tied}, config.where
    )


def _normalised(config: Metadata) -> Metadata:
    """The stated width is that of an MLP without a gate, which has two matrices where this one has three."""
    width = config.size("block_ff_dim" if config.get("block_ff_dim") else "intermediate_size")
    if config.get("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if config.get("block_ffn_dim_multiplier"):
            width = int(config.positive("block_ffn_dim_multiplier") * width)
            width += -width % config.size("block_multiple_of")
    return with_usual_keys(Metadata({**config.values, "intermediate_size": width}, config.where))


FAMILY = Family(
    model_types=("lfm2", "lfm2_vl"),
    gguf_architecture="lfm2",
    layer=lambda settings, index: Layer(mixer(settings, index), settings.mlp(index)),
    defaults={
        "max_position_embeddings": 128000,
        "num_key_value_heads": 8,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    normalised_config=_normalised,
    safetensors=Layout(
        names={
            "model.embedding_norm": "model.norm",  # despite its name, it is the last
            "operator_norm": "input_layernorm",
            "ffn_norm": "post_attention_layernorm",
            "self_attn.out_proj": "self_attn.o_proj",
            **{f"self_attn.{part}_layernorm": f"self_attn.{part}_norm" for part in "qk"},
            **{f"conv.{theirs}": f"{RECURRENT}.{ours}" for theirs, ours in _CONVOLUTION.items()},
            **{f"feed_forward.{theirs}": f"mlp.{ours}" for theirs, ours in MLP_PARTS.items()},
        }
    ),
    gguf=Layout(
        names={
            "token_embd_norm": "model.norm",
            **{f"shortconv.{theirs}": f"{RECURRENT}.{ours}" for theirs, ours in _CONVOLUTION.items()},
        }
    ),
    vocabulary=Vocabulary(pre_tokenizers={"<|im_start|>": "lfm2"}, templates=("lfm2",)),
)
