"""How a GGUF file holds a Gated DeltaNet layer. Qwen3-Next's keeps the order of its heads."""

import numpy as np

_NAMES = {
    "in_proj_qkv.weight": "attn_qkv.weight",
    "in_proj_z.weight": "attn_gate.weight",
    "in_proj_b.weight": "ssm_beta.weight",
    "in_proj_a.weight": "ssm_alpha.weight",
    "in_proj_qkvz.weight": "ssm_in.weight",
    "in_proj_ba.weight": "ssm_ba.weight",
    "conv1d.weight": "ssm_conv1d.weight",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "norm.weight": "ssm_norm.weight",
    "out_proj.weight": "ssm_out.weight",
}


def delta_header(config):
    return {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "full_attention_interval": 4,
        "rope.dimension_sections": [1, 1, 0, 0],
    }


def delta_tensor(name, values, config):
    """Its name, and a copy in which the value heads take the key heads in turn."""
    layer, part = name.removeprefix("model.layers.").split(".linear_attn.")
    heads, axis = config.linear_num_value_heads, int(part == "out_proj.weight")
    order = np.arange(values.shape[axis])
    if part != "norm.weight" and config.model_type != "qwen3_next":
        of_values = order[-heads * config.linear_value_head_dim :]
        of_values[:] = (
            of_values.reshape(config.linear_num_key_heads, -1, len(of_values) // heads).swapaxes(0, 1).flatten()
        )
    return f"blk.{layer}.{_NAMES[part]}", np.take(-np.exp(values) if part == "A_log" else values, order, axis)
