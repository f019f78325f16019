"""Safetensors that are stored as 8-bit floats with scales, read as plain floats."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import FLOATS, Tensor, Tensors
from forerun.errors import ModelError

_SCALES = ("_scale_inv", "_scale")  # after a weight's name. Despite the first's, both multiply it
# For rounding the activations and the cache, which is not done here.
_OTHER_SCALES = tuple(f"{name}_scale" for name in ("input", "activation", ".k", ".v", ".q", ".kv"))


def check_quantisation(config: Mapping[str, Any]) -> None:
    stated = Metadata(config, "config.json: ")
    settings = stated.within("text_config", config).within("quantization_config")
    method = str(settings.get("quant_method", "an unnamed method"))
    is_float8 = settings.get("format") == "float-quantized" or settings.get("quant_algo") == "FP8"
    if settings.values and not (is_float8 or method in ("fp8", "fbgemm_fp8", "mxfp4")):
        raise ModelError(
            f"config.json: its quantization_config names {method[:40]}, whose weights are not read; "
            "take a GGUF file of this model, or its weights in floats or FP8"
        )


def without_float8(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    settings = Metadata(config, "config.json: ").within("quantization_config")
    block = settings.items("weight_block_size", int, 2) if settings.get("weight_block_size") else None
    if not (coded := [name for name, tensor in tensors.by_name.items() if tensor.dtype == "F8_E4M3"]):
        return tensors
    by_name = dict(tensors.without(name for name in tensors.by_name if name.endswith(_OTHER_SCALES)).by_name)
    for name in coded:
        scales = next(filter(None, (by_name.pop(name + ending, None) for ending in _SCALES)), None)
        by_name[name] = _scaled(tensors.by_name[name], scales, block)
    return Tensors(tensors.files, by_name, tensors.metadata)


@cache
def _values() -> NDArray[np.float32]:
    """Of each code: a sign, four bits of exponent and three of mantissa. There is no infinity."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissas + 8 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _scaled(codes: Tensor, scales: Tensor | None, block: list[int] | None) -> Tensor:
    """A matrix, or each of a stack, has one scale, or one for each row or block."""
    if not scales:
        return replace(codes, dtype="F32", read=lambda start, stop: _values()[codes.read(start, stop)])
    *stack, rows, columns = (1, 1, *codes.shape)
    matrices, count = math.prod(stack), math.prod(scales.shape)
    across = scales.shape[-1] if len(scales.shape) == len(codes.shape) > 1 else 1
    down, rest = divmod(count, matrices * across) if matrices * across else (0, 0)
    sides = [(rows, down), (columns, across)]
    if block and min(block) > 0 and all(-(-side // size) == n for (side, n), size in zip(sides, block, strict=True)):
        height, width = block
    elif down and not rest and not any(side % n for side, n in sides):
        height, width = rows // down, columns // across
    else:
        height = width = 0
    if scales.dtype not in FLOATS or rest or not height * width:
        raise ModelError(f"the tensor {scales.name} does not hold the scales of {codes.name}")

    def read(start: int, stop: int) -> NDArray[np.float32]:
        grid = scales.read(0, math.prod(scales.shape[:-1] or scales.shape)).reshape(matrices, down, across)
        matrix, row = np.divmod(np.arange(start, stop), rows)
        factors = grid[matrix, row // height].repeat(width, axis=1)[:, :columns]
        return np.asarray(_values()[codes.read(start, stop)] * factors, np.float32)

    return replace(codes, dtype="F32", read=read)
