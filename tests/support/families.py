"""Tiny random models of transformers' families."""

import copy

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.models import TEMPLATE, edit_json, load
from support.vocabularies import byte_tokenizer

_SHAPE = {
    "vocab_size": 261,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 320,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3}
FAMILIES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 6},
    "gemma2": _MIXED,
    "gemma3_text": _MIXED,
    "phi3": {"sliding_window": 9},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _EXPERTS,
    "qwen3_moe": _EXPERTS | {"head_dim": 16, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gpt2": {},
}
_DELTA = {"num_hidden_layers": 4, "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 40},
}
_MAMBA = _GRANITE | {"layer_types": ["mamba", "mamba", "attention", "mamba"], "num_hidden_layers": 4}
_MAMBA |= {"mamba_n_heads": 6, "mamba_d_state": 32, "mamba_chunk_size": 16, "shared_intermediate_size": 40}
_CONVOLVED = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]}
RECURRENT = HYBRIDS | {
    "qwen3_next": HYBRIDS["qwen3_5_moe_text"],
    "granitemoehybrid": _MAMBA | _EXPERTS,
    "lfm2": _CONVOLVED | {"intermediate_size": 96, "block_multiple_of": 32},
    "lfm2_moe": _CONVOLVED | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
}
_GROWING = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 40}
_GROWING |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
_GEMMA4 = {"num_hidden_layers": 5, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["full_attention"]}
_GEMMA4 |= {"global_head_dim": 32, "num_kv_shared_layers": 3, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 261}
_OTHERS = {"gemma4_text": _MIXED | _GEMMA4, "gpt_oss": _MIXED | _EXPERTS}
_OTHERS |= {"smollm3": {"num_hidden_layers": 4}, "ministral3": {"head_dim": 16, "rope_parameters": _GROWING}}


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    settings = _SHAPE | (FAMILIES | RECURRENT | _OTHERS).get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))  # transformers writes into them
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # so that the state remembers for tens of tokens, and not for one
            weight.data -= 5
        if weight.dim() == 1 or name.endswith("bias"):  # gains and biases, which start as ones and zeros
            weight.data += 0.2 * torch.randn_like(weight)
        if name.endswith("gate_up_proj_bias"):  # so that gpt-oss's bounds are met
            weight.data *= 20
    for name, scalar in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            scalar += 0.2 * torch.randn_like(scalar)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def reference(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def native(path, quant="none", **options):
    return load(path, quant, backend="native", **options).backend


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def tiny_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().core(), eos_token="</s>", pad_token="</s>", padding_side="left"
    )


def to_mxfp4(model, folder, exponents):
    """Gives a saved gpt-oss random experts, stored as they are released."""
    file, rng = folder / "model.safetensors", torch.Generator().manual_seed(0)
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=rng)
            scales = torch.randint(exponents.start, exponents.stop, shape, dtype=torch.uint8, generator=rng)
            weight.data = transformers.integrations.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            del tensors[name]
    save_file(tensors, file)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
