"""Safetensors, whole or sharded. The library is not used to read them, as it maps the file."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from forerun.checkpoint.files import INDEX, WHOLE, ModelFiles
from forerun.checkpoint.source_file import SourceFile
from forerun.checkpoint.tensors import NUMBERS, Tensor, Tensors
from forerun.errors import ModelError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def weight_files(files: ModelFiles) -> list[SourceFile]:
    if files.has(WHOLE):
        return [files.open(WHOLE)]
    if not files.find(INDEX):
        raise files.missing(f"{WHOLE} or {INDEX}")
    places = files.read_json(INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in places.values()
    ):
        raise ModelError(f"the weight_map in {INDEX} must name files that lie beside it")
    return [files.open(name) for name in sorted(set(places.values()))]


def _read_header(file: SourceFile) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the metadata."""
    length = int.from_bytes(file.read(0, min(8, file.size)).tobytes(), "little")
    if length > min(file.size - 8, _MAX_HEADER_BYTES):
        raise ValueError("its header runs past its end, or is too long")
    entries = json.loads(file.read(8, length).tobytes().decode())
    metadata = dict(entries.pop("__metadata__", None) or {})
    tensors, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape, (start, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        sound = all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
        if not (sound and len(shape) <= 64 and dtype.isprintable() and position == start <= end):
            raise ValueError(f"the tensor {name!r} has an impossible type, shape or place")
        if dtype in NUMBERS and end - start != math.prod(shape) * np.dtype(NUMBERS[dtype]).itemsize:
            raise ValueError(f"the tensor {name!r} has another size than its shape implies")
        tensors[name], position = Tensor.stored(name, dtype, shape, file, 8 + length + start, end - start), end
    if 8 + length + position != file.size:
        raise ValueError(f"it has {file.size} bytes, and its tensors end at byte {8 + length + position}")
    return tensors, metadata


def read_safetensors(files: list[SourceFile]) -> Tensors:
    by_name: dict[str, Tensor] = {}
    metadata: dict[str, Any] = {}
    for file in files:
        try:
            tensors, metadata = _read_header(file)
            by_name |= tensors
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:  # JSON of any shape
            raise ModelError(f"{file.path} is truncated or damaged: {str(error)[:300]}") from None
    return Tensors(files, by_name, metadata)
