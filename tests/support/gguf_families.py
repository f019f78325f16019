"""What the GGUF files of some families have beside the usual."""

import numpy as np

_GEMMA4_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}
_MAMBA_NAMES = {"mamba.dt_bias": "ssm_dt.bias", "mamba.D": "ssm_d", "mamba.norm.weight": "ssm_norm.weight"}
_NAMES = {"gemma4": _GEMMA4_NAMES, "granitehybrid": _MAMBA_NAMES}
_NAMES["lfm2moe"] = {"feed_forward.expert_bias": "exp_probs_b.bias"}


def own_header(architecture, model):
    config = model.config
    if architecture == "gemma4":
        return _gemma4_header(model)
    attends = ["full_attention" in kind for kind in getattr(config, "layer_types", None) or ()]
    kv_heads = {"attention.head_count_kv": [(one and config.num_key_value_heads) or 0 for one in attends]}
    match architecture:
        case "gpt-oss":
            return {"expert_feed_forward_length": config.intermediate_size}
        case "smollm3":
            return {"attention.rope_pattern": list(map(bool, config.no_rope_layers))}
        case "mistral3":
            growth = config.rope_parameters["llama_4_scaling_beta"]
            return {"attention.temperature_scale": growth, "rope.scaling.yarn_log_multiplier": 1.0}
        case "granitehybrid":
            sizes = {"conv_kernel": config.mamba_d_conv, "state_size": config.mamba_d_state}
            sizes |= {"group_count": config.mamba_n_groups, "time_step_rank": config.mamba_n_heads}
            sizes["inner_size"] = config.mamba_expand * config.hidden_size
            own = {"rope.scaling.finetuned": config.position_embedding_type == "rope"}
            own["expert_shared_feed_forward_length"] = config.shared_intermediate_size
            return kv_heads | own | {f"ssm.{key}": size for key, size in sizes.items()}
        case "lfm2":
            width = model.model.layers[0].feed_forward.w1.out_features
            return kv_heads | {"shortconv.l_cache": config.conv_L_cache, "feed_forward_length": width}
        case "lfm2moe":
            own = {"expert_count": config.num_experts, "leading_dense_block_count": config.num_dense_layers}
            return kv_heads | own | {"shortconv.l_cache": config.conv_L_cache, "expert_gating_func": 2}
    return {}


def _gemma4_header(model):
    config, layers = model.config, model.model.layers
    full, sliding = layers[-1].self_attn.head_dim, layers[0].self_attn.head_dim
    return {
        "feed_forward_length": [layer.mlp.intermediate_size for layer in layers],
        "attention.head_count_kv": [config.num_attention_heads // one.self_attn.num_key_value_groups for one in layers],
        **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), full),
        **dict.fromkeys(
            ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), sliding
        ),
        "attention.sliding_window_pattern": [layer.self_attn.is_sliding for layer in layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "final_logit_softcapping": config.final_logit_softcapping,
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
    }


def own_tensors(architecture, name, values, config):
    """Those that a layer's weight becomes, each a view of it, if they are particular to the architecture."""
    layer, _, part = name.removeprefix("model.layers.").partition(".")
    if part in _NAMES.get(architecture, ()):
        yield f"blk.{layer}.{_NAMES[architecture][part]}", values
    if part == "mamba.A_log":
        yield f"blk.{layer}.ssm_a", -np.exp(values)
    if part.startswith("shared_mlp."):
        pieces, ending = ["gate", "up"] if "input" in part else ["down"], "_shexp" * bool(config.num_local_experts)
        for piece, rows in zip(pieces, np.split(values, len(pieces)), strict=True):
            yield f"blk.{layer}.ffn_{piece}{ending}.weight", rows
    if architecture != "gpt-oss":
        return
    if part == "self_attn.sinks":
        yield f"blk.{layer}.attn_sinks.weight", values
    if part.startswith("mlp.experts."):
        pieces, ending = ["gate", "up"] if "gate_up" in part else ["down"], "bias" if "bias" in part else "weight"
        for first, piece in enumerate(pieces):
            own = values[..., first :: len(pieces)]
            yield f"blk.{layer}.ffn_{piece}_exps.{ending}", own if ending == "bias" else np.swapaxes(own, 1, 2)
