"""The llama back end in tests. They run on a GPU if the library has one."""

import gguf
import numpy as np
import torch
from support.gguf_models import add_setting, byte_vocabulary, finished
from support.models import TEMPLATE

from forerun.config import EngineConfig
from forerun.runtime.model import Model

EXACT = {"backend": "llama", "cache_type": "f32", "threads": 1, "progress": False}


def as_the_library_has(family):
    """What it takes for granted of a family, and does not read from the file."""
    if family.startswith(("qwen3_5", "qwen3_next")):
        return {"linear_value_head_dim": 16}
    gemma3 = {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 16}
    return {"qwen2": {"use_sliding_window": False}, "phi3": {"sliding_window": None}, "gemma3_text": gemma3}.get(
        family, {}
    )


def on_llama(path, **options):
    return Model(EngineConfig(model=path, **EXACT | options)).backend


def rounding(backend):
    """Of logits near 1. The library's usual attention has 16 bits, and so have some sums on a GPU."""
    is_narrow = backend.name == "llama" and (backend.placement.offload.gpus or backend.config.cache_type != "f32")
    return 0.02 if is_narrow else 1e-4


def _writer(path, architecture, layers, context, width, heads):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(4 * width)
    writer.add_head_count(heads)
    writer.add_chat_template(TEMPLATE)
    for key, value in byte_vocabulary().items():
        add_setting(writer, f"tokenizer.ggml.{key}", value)
    return writer


def write_cogvlm(path, width=32):
    """A family whose graph gives the logits of a pass's first rows, whichever are asked for."""
    writer, random = _writer(path, "cogvlm", 1, 320, width, 2), np.random.default_rng(0)
    writer.add_layer_norm_rms_eps(1e-5)
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    shapes = dict.fromkeys(("token_embd", "output"), (len(byte_vocabulary()["tokens"]), width))
    for names, rows, columns in [
        (("attn_qkv", "vis_attn_qkv"), 3, 1),
        (("attn_output", "vis_attn_output"), 1, 1),
        (("ffn_gate", "vis_gate", "ffn_up", "vis_up"), 4, 1),
        (("ffn_down", "vis_down"), 1, 4),
    ]:
        shapes |= {f"blk.0.{name}": (rows * width, columns * width) for name in names}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", 0.1 * random.standard_normal(shape, np.float32))
    return finished(writer, path)


@torch.no_grad()
def write_gpt2(path, model):
    """A family that the native core lacks."""
    config = model.config
    writer = _writer(path, "gpt2", config.n_layer, config.n_positions, config.n_embd, config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for name, weight in model.named_parameters():
        values = weight.numpy().T if ".c_" in name else weight.numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), np.ascontiguousarray(values))
    return finished(writer, path)
