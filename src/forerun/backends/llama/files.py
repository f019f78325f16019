"""The files that the library is given. It does not read Ollama's layout, so such a file is rewritten once."""

import math
import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from forerun import storage
from forerun.backends.native.room import LARGEST_UNASKED, SPARE_DISK
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.tensors import Tensor, Tensors
from forerun.errors import ModelError
from forerun.models.naming import BESIDE_IN_GGUF
from forerun.ownership import COPY_MARK, WEIGHTS
from forerun.progress import progress_bar
from forerun.storage import gb

_SLAB_BYTES = 1 << 24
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


def _as_expected(settings: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    """The library is stricter than the native core."""
    own = {key: value for key, value in settings.items() if not key.startswith(("split.", "general.alignment"))}
    architecture, by_name = own["general.architecture"], tensors.by_name
    if isinstance(sections := own.get(key := f"{architecture}.rope.dimension_sections"), list):
        own[key] = [*sections, 0, 0, 0, 0][:4]
    if experts := next((tensor for name, tensor in by_name.items() if name.endswith("ffn_down_exps.weight")), None):
        own.setdefault(f"{architecture}.expert_feed_forward_length", experts.shape[-1])
    for key in "tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type":
        if isinstance(own.get(key), list) and "token_embd.weight" in by_name:  # a picture's token may have no row
            own[key] = own[key][: by_name["token_embd.weight"].shape[0]]
    return own


def _header(settings: Mapping[str, Any], tensors: Tensors) -> bytes:
    own = _as_expected(settings, tensors)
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


class _Copy:
    def __init__(self, files: ModelFiles, place: str) -> None:
        assert files.gguf
        self.tensors, self.path = text_tensors(files), storage.home() / "weights" / f"{files.label}-llama.bin"
        self.header = _header({COPY_MARK: stamp_of(files), **files.gguf.settings.values}, self.tensors)
        sizes = [tensor.stored_bytes for tensor in self.tensors.by_name.values()]
        self.size = len(self.header) + sum(size + len(_padding(size)) for size in sizes)
        self.cause = f"{files.name} is in Ollama's layout, so llama.cpp's library needs a copy of {gb(self.size)}"
        if self.is_there():
            return
        if place == "memory" or (place == "auto" and self.size > LARGEST_UNASKED and not self.path.exists()):
            raise ModelError(f"{self.cause}, which --converted disk allows")
        if self.size > (free := storage.free_bytes(self.path)) - SPARE_DISK:
            raise ModelError(f"{self.cause}, and {self.path.parent} has {gb(free)} free")

    def is_there(self) -> bool:
        with suppress(OSError), self.path.open("rb") as file:
            return self.path.stat().st_size == self.size and file.read(len(self.header)) == self.header
        return False

    def write(self, progress: bool) -> None:
        with storage.locked(self.path):
            if self.is_there():  # another process got there first
                return
            bar = progress_bar("Converting weights", progress, total=self.size, unit="B", unit_scale=True, leave=False)
            with bar, storage.replacing(self.path, WEIGHTS) as file:
                file.write(self.header)
                for slab in chain.from_iterable(map(_slabs, self.tensors.by_name.values())):
                    bar.update(file.write(slab))


def library_paths(files: ModelFiles, place: str, progress: bool) -> list[Path]:
    """`place` is the option `converted`."""
    assert files.gguf
    paths = files.gguf.tensors.paths  # which downloads them
    if not files.gguf.is_translated:
        return paths
    if not (copy := _Copy(files, place)).is_there():
        try:
            copy.write(progress)
        except OSError as error:
            raise ModelError(f"{copy.cause}, which cannot be written: {error}") from None
    return [copy.path]


def stamp_of(files: ModelFiles) -> str:
    """Empty until they have been downloaded."""
    tensors = text_tensors(files)
    return tensors.stamp if all(file.is_here for file in tensors.files) else ""


@contextmanager
def dry_paths(files: ModelFiles, place: str) -> Iterator[list[Path]]:
    """For a dry run, which reads only headers. What has yet to be downloaded or copied is left hollow."""
    assert files.gguf
    copy = _Copy(files, place) if files.gguf.is_translated else None
    if copy.is_there() if copy else stamp_of(files):
        yield library_paths(files, place, False)
        return
    parts = zip(files.gguf.tensors.files, files.gguf.header_sizes, strict=True)
    hollows = [(copy.header, copy.size)] if copy else [(file.read(0, end).tobytes(), file.size) for file, end in parts]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(part)) for part in range(len(hollows))]
        for path, (header, size) in zip(paths, hollows, strict=True):
            with path.open("wb") as file:
                file.write(header)
                file.truncate(size)
        yield paths
