"""The header of one GGUF file. The gguf package's reader trusts every size, and takes seconds over a vocabulary."""

import math
import struct
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from forerun import _native
from forerun.checkpoint.source_file import SourceFile
from forerun.checkpoint.tensors import Tensor

MAX_HEADER_BYTES, MAX_ENTRIES, MAX_LIST_ITEMS = 64 << 20, 16384, 4_000_000
_VERSIONS = (2, 3)
_ALIGNMENT = "general.alignment"
_LENGTH = struct.Struct("<Q")


class GgufHeader:
    """Raises a ValueError that says what is wrong with the file."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self._data, self._at, self._items = file, b"", 0, 0
        _, version, tensor_count, value_count = self._unpack("<4sIQQ")
        if version not in _VERSIONS:
            raise ValueError(f"it has version {version}" if version & 0xFFFF else "it is big-endian")
        if max(tensor_count, value_count) > MAX_ENTRIES:
            raise ValueError(f"its header claims more than {MAX_ENTRIES} settings or tensors")
        self.values: dict[str, Any] = {}
        for _ in range(value_count):
            key, kind = self._name(), GGUFValueType(*self._unpack("<I"))
            if key in self.values or (key == _ALIGNMENT and kind != GGUFValueType.UINT32):
                raise ValueError(f"the setting {key} comes twice, or has the wrong type")
            self.values[key] = self._list() if kind == GGUFValueType.ARRAY else self._values(kind, 1)[0]
        self.tensors = self._tensors(tensor_count)
        self.size = self._at

    def _load(self, end: int) -> bytes:
        """The file up to `end`, at least."""
        if end > self._file.size:
            raise ValueError("its header runs past its end")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than {MAX_HEADER_BYTES >> 20} MiB")
        if end > (loaded := len(self._data)):
            self._data += self._file.read(loaded, min(2 * end, self._file.size, MAX_HEADER_BYTES) - loaded).tobytes()
        return self._data

    def _take(self, count: int) -> bytes:
        self._at += count
        return self._load(self._at)[self._at - count : self._at]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _name(self) -> str:
        [name] = self._strings(1)
        if len(name) > 256 or not name.isprintable():
            raise ValueError("a name in its header is not text")
        return name

    def _list(self) -> list[Any]:
        kind, count = self._unpack("<IQ")
        self._items += count
        if self._items > MAX_LIST_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"its lists are nested, or claim more than {MAX_LIST_ITEMS} items")
        return self._values(GGUFValueType(kind), count)

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        dtype = np.dtype(kind.name.lower())
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while len(strings) < count:
            start = self._at + _LENGTH.size
            data = self._load(start + _LENGTH.unpack_from(self._load(start), self._at)[0])  # one more, at least
            more, self._at = _native.read_strings(data, self._at, count - len(strings))
            strings += more
        return strings

    def _tensors(self, count: int) -> dict[str, Tensor]:
        entries = []
        for _ in range(count):
            name, sizes = self._name(), self._values(GGUFValueType.UINT64, *self._unpack("<I"))
            raw_type, offset = self._unpack("<IQ")
            entries.append((offset, name, raw_type, tuple(sizes[::-1])))
        alignment = self.values.get(_ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        if alignment.bit_count() != 1:
            raise ValueError("its alignment is not a power of two")
        start = end = self._at + -self._at % alignment
        tensors: dict[str, Tensor] = {}
        for offset, name, raw_type, shape in sorted(entries):
            if raw_type not in GGML_QUANT_SIZES:
                raise ValueError(f"the tensor {name} has the unknown type {raw_type}")
            block, block_bytes = GGML_QUANT_SIZES[raw_type]
            if not 1 <= len(shape) <= 4 or not all(shape) or shape[-1] % block or name in tensors:
                raise ValueError(f"the tensor {name} has an impossible shape, or comes twice")
            if start + offset < end:
                raise ValueError(f"the tensor {name} overlaps another")
            size = math.prod(shape) // block * block_bytes
            if (end := start + offset + size) > self._file.size:
                raise ValueError(f"it has {self._file.size} bytes, and the tensor {name} ends at byte {end}")
            tensors[name] = Tensor.stored(
                name, GGMLQuantizationType(raw_type).name, shape, self._file, end - size, size
            )
        return tensors
