"""The files that the library is given. It does not read Ollama's layout, so such a file is rewritten once."""

import hashlib
import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from forerun import storage
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.tensors import Tensor, Tensors
from forerun.errors import ModelError
from forerun.models.naming import BESIDE_IN_GGUF
from forerun.ownership import COPY_MARK, WEIGHTS
from forerun.progress import progress_bar
from forerun.storage import gb

_SLAB_BYTES = 1 << 24
_SPARE_DISK = 1e9
_KINDS = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}


def text_tensors(files: ModelFiles) -> Tensors:
    """Ollama keeps a model's eyes and ears in the same file."""
    assert files.gguf
    stored = files.gguf.tensors
    return stored.without(filter(BESIDE_IN_GGUF.match, stored.by_name)) if files.gguf.is_translated else stored


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode())) + data


def _value(value: Any) -> bytes:
    """In the types that the library expects: the reader has not kept those of the file."""
    items = value if isinstance(value, list) else [value]
    kind = _KINDS[type(items[0]) if items else int]
    if kind == GGUFValueType.UINT32 and not all(0 <= item < 2**32 for item in items):
        kind = GGUFValueType.INT32 if all(abs(item) < 2**31 for item in items) else GGUFValueType.INT64
    elif kind == GGUFValueType.UINT32 and items is value and max(items, default=0) < 2**31:
        kind = GGUFValueType.INT32
    data = b"".join(map(_text, items)) if kind == GGUFValueType.STRING else np.array(items, kind.name.lower()).tobytes()
    head = struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(items)) if items is value else struct.pack("<I", kind)
    return head + data


def _padding(size: int) -> bytes:
    return bytes(-size % GGUF_DEFAULT_ALIGNMENT)


def _header(settings: Mapping[str, Any], tensors: Tensors) -> bytes:
    own = {key: value for key, value in settings.items() if not key.startswith(("split.", "general.alignment"))}
    parts, offset = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors.by_name), len(own))], 0
    parts += (_text(key) + _value(value) for key, value in own.items())
    for name, tensor in tensors.by_name.items():
        shape, kind = tensor.shape[::-1], GGMLQuantizationType[tensor.dtype]
        parts.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset))
        offset += tensor.stored_bytes + len(_padding(tensor.stored_bytes))
    return (header := b"".join(parts)) + _padding(len(header))


def _slabs(tensor: Tensor) -> Iterator[bytes]:
    rows = math.prod(tensor.shape[:-1] or tensor.shape)
    step = max(1, _SLAB_BYTES * rows // tensor.stored_bytes)
    for start in range(0, rows, step):
        values = tensor.read(start, min(start + step, rows))
        if tensor.dtype == "BF16":
            values = (np.ascontiguousarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)
        yield values.astype({"F32": "<f4", "F16": "<f2"}.get(tensor.dtype, values.dtype), copy=False).tobytes()
    yield _padding(tensor.stored_bytes)


def library_paths(files: ModelFiles, place: str, progress: bool) -> list[Path]:
    """`place` is the option `converted`."""
    assert files.gguf
    if not files.gguf.is_translated:
        return files.gguf.tensors.paths
    cause = f"llama.cpp's library needs a copy of {files.name}, which is in Ollama's layout"
    if place == "memory":
        raise ModelError(f"{cause}, and --converted memory keeps none")
    tensors, path = text_tensors(files), storage.home() / "weights" / f"{files.label}-llama.bin"
    source = hashlib.sha256(tensors.stamp.encode()).hexdigest()
    header = _header({COPY_MARK: source, **files.gguf.settings.values}, tensors)
    size = len(header) + sum(one.stored_bytes + len(_padding(one.stored_bytes)) for one in tensors.by_name.values())

    def is_there() -> bool:
        with suppress(OSError), path.open("rb") as file:
            return path.stat().st_size == size and file.read(len(header)) == header
        return False

    if is_there():
        return [path]
    if size > (free := storage.free_bytes(path)) - _SPARE_DISK:
        raise ModelError(f"{cause}: that is {gb(size)}, and {path.parent} has {gb(free)} free")
    try:
        with storage.locked(path):
            if is_there():  # another process got there first
                return [path]
            bar = progress_bar("Rewriting Ollama's file", progress, total=size, unit="B", unit_scale=True, leave=False)
            with bar, storage.replacing(path, WEIGHTS) as file:
                file.write(header)
                for tensor in tensors.by_name.values():
                    for slab in _slabs(tensor):
                        bar.update(file.write(slab))
    except OSError as error:
        raise ModelError(f"{cause}, and that cannot be written: {error}") from None
    return [path]
