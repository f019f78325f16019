"""What the GGUF files of gpt-oss and Gemma 4 have beside the usual."""

import numpy as np

_GEMMA4_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.proj.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def gemma4_header(model):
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


def own_tensors(architecture, name, values):
    """Those that a layer's weight becomes, each a view of it, if they are particular to the architecture."""
    layer, _, part = name.removeprefix("model.layers.").partition(".")
    if architecture == "gemma4" and part in _GEMMA4_NAMES:
        yield f"blk.{layer}.{_GEMMA4_NAMES[part]}", values
    if architecture != "gpt-oss":
        return
    if part == "self_attn.sinks":
        yield f"blk.{layer}.attn_sinks.weight", values
    if part.startswith("mlp.experts."):
        pieces, ending = ["gate", "up"] if "gate_up" in part else ["down"], "bias" if "bias" in part else "weight"
        for first, piece in enumerate(pieces):
            own = values[..., first :: len(pieces)]
            yield f"blk.{layer}.ffn_{piece}_exps.{ending}", own if ending == "bias" else np.swapaxes(own, 1, 2)
