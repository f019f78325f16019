"""Every family's tensors, from either kind of file, under the names and in the order of Llama's safetensors."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.config import ModelConfig
from forerun.checkpoint.families import LLAMA
from forerun.checkpoint.tensors import Tensor, Tensors

# Llama has neither of the outer norms, and Gemma's name for the first is Llama's for the norm before the MLP.
OUT_NORM, DOWN_NORM = "self_attn.out_layernorm", "post_feedforward_layernorm"
_FROM_GEMMA = {"post_attention_layernorm": OUT_NORM, "pre_feedforward_layernorm": "post_attention_layernorm"}
_FROM_GGUF = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": OUT_NORM,
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "post_ffw_norm": DOWN_NORM,
}
_GGUF_ROTARY = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # read with the config
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # within one that also sees images
_NAME = re.compile(r"(?:(?:blk|model\.layers)\.(\d+)\.)?(.*)\.(weight|bias)")


def from_safetensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    by_name, offset = {}, config.family.gain_offset
    for name, tensor in tensors.by_name.items():
        name = _renamed(_TEXT_MODEL.sub("", name), _FROM_GEMMA if config.family.outer_norms else {})
        by_name[name] = _plus(tensor, offset) if offset and name.endswith("norm.weight") else tensor
    return Tensors(tensors.paths, _unfused(by_name, config))


def from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    names = _FROM_GGUF | ({"ffn_up": "mlp.gate_up_proj"} if config.family.fused_mlp else {})
    renamed = {_renamed(name, names): tensor for name, tensor in tensors.by_name.items() if name not in _GGUF_ROTARY}
    by_name = _unfused(renamed, config)
    for name, tensor in by_name.items():
        if config.family is LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
            by_name[name] = _unpaired(tensor, config.head_dim)
    return Tensors(tensors.paths, by_name)


def _renamed(name: str, names: dict[str, str]) -> str:
    if not (match := _NAME.fullmatch(name)):
        return name
    layer, part, ending = match.groups()
    return f"{f'model.layers.{layer}.' if layer else ''}{names.get(part, part)}.{ending}"


def _unfused(by_name: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """A fused tensor of the wrong height stays whole, and its pieces are then missed."""
    mlp = dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), config.intermediate)
    for name, tensor in list(by_name.items()):
        for fused, pieces in ("self_attn.qkv_proj", config.qkv_rows), ("mlp.gate_up_proj", mlp):
            if fused in name and tensor.shape[:1] == (sum(pieces.values()),):
                del by_name[name]
                first = 0
                for piece, rows in pieces.items():
                    by_name[name.replace(fused, piece)] = _rows_from(tensor, first, rows)
                    first += rows
    return by_name


def _rows_from(tensor: Tensor, first: int, rows: int) -> Tensor:
    shape = rows, *tensor.shape[1:]
    return replace(tensor, shape=shape, read=lambda start, stop: tensor.read(first + start, first + stop))


def _plus(tensor: Tensor, offset: float) -> Tensor:
    return replace(tensor, read=lambda start, stop: tensor.read(start, stop).astype(np.float32) + offset)


def _unpaired(tensor: Tensor, head_dim: int) -> Tensor:
    """In GGUF's Llama, neighbours turn together. Here, as in transformers, a head's two halves do."""

    def read(start: int, stop: int) -> NDArray[Any]:
        first = start - start % head_dim
        heads = tensor.read(first, stop + -stop % head_dim)
        halves = heads.reshape(-1, head_dim // 2, 2, heads.shape[1]).swapaxes(1, 2)
        return halves.reshape(heads.shape)[start - first : stop - first]

    return replace(tensor, read=read)
