"""OpenAI's gpt-oss: experts with biases, attention sinks, and a short window in every other layer."""

from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import Tensor
from forerun.models import views
from forerun.models.family import Family
from forerun.models.naming import EXPERTS, ROUTER


def _text_config(config: Metadata) -> Metadata:
    if config.within("quantization_config").get("quant_method") != "mxfp4":
        return config
    return Metadata({**config.values, "quantization_config": None}, config.where)


def _rearranged(by_name: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its safetensors hold the experts as MXFP4 or transposed, with the gate's and the up's outputs in turn."""
    for name in [name for name in by_name if name.endswith(f"{EXPERTS}.down_proj_bias.weight")]:
        within = name.removesuffix("down_proj_bias.weight")
        for stored, parts in ("gate_up", ("gate", "up")), ("down", ("down",)):
            whole, blocks, scales, bias = (
                by_name.pop(f"{within}{stored}_proj{ending}.weight", None)
                for ending in ("", "_blocks", "_scales", "_bias")
            )
            stack = views.mxfp4(blocks, scales) if blocks and scales else whole and views.transposed(whole)
            for first, part in enumerate(parts):
                if stack:
                    by_name[f"{within}{part}_proj.weight"] = views.every_nth_row(stack, len(parts), first)
                if bias:
                    by_name[f"{within}{part}_proj.bias"] = views.flat(bias, len(parts), first)
    return by_name


FAMILY = Family(
    model_types=("gpt_oss",),
    gguf_architecture="gpt-oss",
    gguf_pre_tokenizers={"<|return|>": "gpt-4o"},
    activation="clamped_swiglu",
    qkv_bias=True,
    all_biases=True,
    sinks=True,
    text_config=_text_config,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    fixed_options={"attention_bias": True, "swiglu_limit": 7, "swiglu_alpha": 1.702},
    activation_key=None,
    has_window=lambda config, layer: layer % 2 == 0,
    has_experts=lambda config, layer: True,
    safetensors_names={"mlp.router": ROUTER},
    safetensors_rearranged=_rearranged,
    # The first files do not say that its YaRN has no whole bounds.
    gguf_settings=lambda header: Metadata({"rope.scaling.yarn_truncate": False, **header.values}, header.where),
    gguf_keys=("attention.sliding_window", "attention.sliding_window_pattern"),
    gguf_window_pattern=2,
    gguf_names={"post_attention_norm": "post_attention_layernorm", "attn_sinks": "self_attn.sinks"},
)
