"""Tiny random GGUF files, laid out as llama.cpp's converter lays them out."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from support.families import tiny_model
from support.gguf_delta import delta_header, delta_tensor
from support.gguf_families import own_header, own_tensors
from support.models import TEMPLATE
from support.vocabularies import byte_tokenizer

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}
_ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
_ARCHITECTURES |= {"gemma4_text": "gemma4", "gpt_oss": "gpt-oss"}
_ARCHITECTURES |= {"ministral3": "mistral3", "qwen3_next": "qwen3next"}
_ARCHITECTURES |= {"granitemoehybrid": "granitehybrid", "lfm2_moe": "lfm2moe"}
_DELTA_NETS = "qwen35", "qwen35moe", "qwen3next"
_NORMS_ABOUT_ZERO = "gemma3", *_DELTA_NETS
_INTERLEAVED = "llama", "smollm3", "mistral3", "granite", "granitemoe", "granitehybrid"
_OPTIONAL_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "feed_forward_length": "intermediate_size",
}
# The package cannot round to these. Where a block's float16 scales lie, and the size that gives weights near 0.05.
_K_SCALES = {Type.Q4_K: {0: 2e-4, 2: 1.5e-3}, Type.Q5_K: {0: 1e-4, 2: 1.5e-3}, Type.Q6_K: {208: 4e-5}}
_K_SCALES |= {Type.Q2_K: {80: 5e-3, 82: 7e-3}, Type.Q3_K: {108: 1e-3}, Type.IQ4_NL: {0: 8e-4}, Type.IQ4_XS: {0: 4e-5}}
_K_SCALES |= {Type[name]: {0: 3e-4} for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.05}  # K types need rows of 256


def stored_as(values, kind, random):
    """The values in a GGUF type. In a K type they are random instead, with every bit of a block in use."""
    if kind not in _K_SCALES:
        return gguf.quantize(values, kind)
    size, size_in_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(values.size // size, size_in_bytes), dtype=np.uint8)
    for at, scale in _K_SCALES[kind].items():
        blocks[:, at : at + 2] = (scale * random.uniform(0.5, 1, (len(blocks), 1))).astype("<f2").view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def mixed(name):
    """Q4_K_M's mix, and a layer in which no two neighbours agree."""
    name = name.removesuffix("_exps")
    odd = {"blk.1.attn_k": "Q8_0", "blk.1.ffn_gate": "Q5_K", "blk.1.ffn_down": "Q5_0", "blk.1.attn_output": "F16"}
    return odd.get(name, "Q6_K" if name.endswith(("attn_v", "ffn_down")) or name == "output" else "Q4_K")


def byte_vocabulary():
    ids = byte_tokenizer().ids
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*sorted(ids, key=ids.get), "ab", "[PAD259]", "[PAD260]"],
        "token_type": [gguf.TokenType.NORMAL] * 256 + [3, 3, 1, 5, 5],
        "merges": ["a b"],
        "bos_token_id": 256,
        "eos_token_id": 257,
    }


def _rope(model):
    """Its settings, and its tensors of factors."""
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    if not (rotary := getattr(model.model, "rotary_emb", None) or getattr(model.model, "pos_emb", None)):
        return {}, {}
    width = 2 * len(getattr(rotary, "inv_freq", getattr(rotary, "full_attention_inv_freq", None)))
    settings, tensors = {"freq_base": float(rope["rope_theta"]), "dimension_count": width}, {}
    if rope["rope_type"] == "linear":
        settings |= {"scaling.type": "linear", "scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings |= {"scaling.type": "yarn", "scaling.factor": rope["factor"]}
        settings["scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "proportional":
        tensors["rope_freqs"] = np.where(rotary.full_attention_inv_freq, 1, 1e30)
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs"] = rope["rope_theta"] ** -(np.arange(0, width, 2) / width) / rotary.inv_freq.numpy()
    if rope["rope_type"] == "longrope":
        settings["scaling.attn_factor"] = rotary.attention_scaling
        settings["scaling.original_context_length"] = config.original_max_position_embeddings
        tensors = {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("short", "long")}
    return settings, tensors


def _header(model, architecture, rope):
    config, gemma4 = model.config, architecture == "gemma4"
    windowed = architecture in ("gemma3", "gemma4", "gpt-oss", "phi3")
    own = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": gemma4 or config.num_key_value_heads,
        **dict.fromkeys(
            ("attention.key_length", "attention.value_length"), gemma4 or getattr(config, "head_dim", None)
        ),
        "attention.layer_norm_rms_epsilon": getattr(config, "norm_eps", None) or config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window if windowed else None,
        **{key: getattr(config, name, None) for key, name in _OPTIONAL_KEYS.items()},
        **{f"rope.{key}": value for key, value in rope.items()},
    }
    own |= own_header(architecture, model)
    if architecture in _DELTA_NETS:
        own = {key: value for key, value in own.items() if architecture != "qwen35" or "expert" not in key}
        own |= delta_header(config) | {"expert_count": getattr(config, "num_experts", None)}
    return {
        **{f"{architecture}.{key}": value for key, value in own.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in byte_vocabulary().items()},
        "tokenizer.chat_template": TEMPLATE,
    }


def _weights(model, architecture):
    """Each by its name in GGUF, as a view of the model's own values."""
    [number] = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    scalars = [
        (name, scalar) for name, scalar in model.named_buffers() if name.endswith(("layer_scalar", "expert_bias"))
    ]
    for name, weight in *model.named_parameters(), *scalars:
        values = weight.detach().numpy()
        if own := list(own_tensors(architecture, name, values, model.config)):
            yield from own
        elif ".linear_attn." in name:
            yield delta_tensor(name, values, model.config)
        elif ".experts." in name:
            parts = ["gate", "up"] if "gate_up" in name else ["down"]
            for part, stack in zip(parts, np.split(values, len(parts), axis=1), strict=True):
                yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", stack
        else:
            yield (
                names.get_name(
                    name.replace("block_sparse_moe.router.", "block_sparse_moe.router.layer."),
                    try_suffixes=(".weight", ".bias"),
                ),
                values,
            )


def write_gguf(path, model=None, types="F32", header=None, edit=None, **splitting):
    """`types` is the matrices' type, or a function of their names. `model` takes on the values that are stored."""
    model, random = model or tiny_model(), np.random.default_rng(0)
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    rope, factors = _rope(model)
    tensors = {f"{name}.weight": (np.asarray(values, np.float32), Type.F32) for name, values in factors.items()}
    for name, values in _weights(model, architecture):
        if (
            values.ndim == 1
            or name.endswith("bias")
            or "ffn_gate_inp" in name
            or name.endswith(("conv1d.weight", "conv.weight"))
        ):
            offset = architecture in _NORMS_ABOUT_ZERO and name.endswith("norm.weight") and "ssm" not in name
            tensors[name] = np.atleast_1d(values.squeeze()) + offset, Type.F32
            continue
        kind = Type[types if isinstance(types, str) else types(name.removesuffix(".weight"))]
        stored = stored_as(values.copy(), kind, random)
        values[:] = gguf.dequantize(stored, kind)
        if architecture in _INTERLEAVED and name.endswith(("attn_q.weight", "attn_k.weight")):
            heads = config.num_attention_heads if "attn_q" in name else config.num_key_value_heads
            half = len(stored) // heads // 2
            stored = stored.reshape(-1, 2, half, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        tensors[name] = stored, kind
    if edit:
        edit(tensors)

    settings = _header(model, architecture, rope) | (header or {})
    writer = gguf.GGUFWriter(path, settings.pop("general.architecture", architecture), **splitting)
    for key, value in settings.items():
        if value is not None:
            add_setting(writer, key, value)
    for name, (stored, kind) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=kind)
    return finished(writer, path)


def add_setting(writer, key, value):
    is_size = type(value) is int and 0 <= value < 2**32  # which the library reads only if it is unsigned
    writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value))


def finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
