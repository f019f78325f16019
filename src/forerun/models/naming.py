"""Gives tensors from either kind of file the names and row order that most safetensors have. Families add theirs."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.tensors import Tensor, Tensors
from forerun.errors import ModelError
from forerun.models.config import ModelConfig

# The norms of a family with `output_norms`.
OUT_NORM, DOWN_NORM = "self_attn.out_layernorm", "post_feedforward_layernorm"
ROUTER, EXPERTS = "mlp.gate", "mlp.experts"  # an expert's number follows the second
_FROM_GGUF = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": ROUTER,
    **{f"ffn_{part}_exps": f"{EXPERTS}.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
}
_GGUF_ROTARY = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # read with the config
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # within one that also sees images
_NAME = re.compile(r"(?:(?:blk|model\.layers)\.(\d+)\.)?(.*)\.(weight|bias)")


def from_safetensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    by_name, offset = {}, config.family.gain_offset
    for name, tensor in tensors.by_name.items():
        name += ".weight" * name.endswith("_proj")  # stacked experts are parameters, with no module around them
        name = _renamed(_TEXT_MODEL.sub("", name), config.family.safetensors_names)
        by_name[name] = _plus(tensor, offset) if offset and name.endswith("norm.weight") else tensor
    return Tensors(tensors.files, _unfused(_unstacked(by_name, config), config))


def from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    names = {**_FROM_GGUF, **config.family.gguf_names}
    renamed = {_renamed(name, names): tensor for name, tensor in tensors.by_name.items() if name not in _GGUF_ROTARY}
    by_name = _unfused(_unstacked(renamed, config), config)
    for name, tensor in by_name.items():
        if config.family.gguf_interleaved_rotary and name.endswith(("q_proj.weight", "k_proj.weight")):
            by_name[name] = _deinterleaved(tensor, config.head_dim)
    return Tensors(tensors.files, by_name)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    if not (match := _NAME.fullmatch(name)):
        return name
    layer, part, ending = match.groups()
    return f"{f'model.layers.{layer}.' if layer else ''}{names.get(part, part)}.{ending}"


def _unstacked(by_name: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Gives each expert matrices of its own."""
    if not (experts := config.experts):
        return by_name
    for layer, part in product(experts.layers, ("gate", "up", "gate_up", "down")):
        within, ending = f"model.layers.{layer}.{EXPERTS}", f"{part}_proj.weight"
        if not (stack := by_name.pop(f"{within}.{ending}", None)):
            continue
        if len(stack.shape) != 3 or stack.shape[0] != experts.count:
            raise ModelError(
                f"the tensor {stack.name} has the shape {stack.shape}, but the config implies {experts.count} matrices"
            )
        matrix, rows = replace(stack, shape=stack.shape[1:]), stack.shape[1]
        by_name |= {f"{within}.{at}.{ending}": _rows_from(matrix, at * rows, rows) for at in range(experts.count)}
    return by_name


def _unfused(by_name: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Splits fused tensors. One of the wrong height stays whole, so its pieces are reported as missing."""
    for name, tensor in list(by_name.items()):
        width = config.experts.width if config.experts and EXPERTS in name else config.intermediate
        for fused, pieces in (
            ("self_attn.qkv_proj", config.qkv_rows),
            ("gate_up_proj", dict.fromkeys(("gate_proj", "up_proj"), width)),
        ):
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


def _deinterleaved(tensor: Tensor, head_dim: int) -> Tensor:
    """From rows for a RoPE that rotates neighbours together, to rows for one that pairs a head's two halves."""

    def read(start: int, stop: int) -> NDArray[Any]:
        first = start - start % head_dim
        heads = tensor.read(first, stop + -stop % head_dim)
        halves = heads.reshape(-1, head_dim // 2, 2, heads.shape[1]).swapaxes(1, 2)
        return halves.reshape(heads.shape)[start - first : stop - first]

    return replace(tensor, read=read)
