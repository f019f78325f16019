"""A GGUF file, or the parts of a split one: its settings, and where its tensors lie."""

import math
import re
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import Tensor, Tensors
from forerun.errors import ModelError

MAX_HEADER_BYTES, MAX_ENTRIES, MAX_LIST_ITEMS, MAX_PARTS = 64 << 20, 16384, 4_000_000, 1024
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_NUMBERS: dict[str, DTypeLike] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def _read_rows(path: Path, offset: int, row_bytes: int, dtype: str, flat: bool, start: int, stop: int) -> NDArray[Any]:
    raw = np.fromfile(path, np.uint8, (stop - start) * row_bytes, offset=offset + start * row_bytes)
    if len(raw) < (stop - start) * row_bytes:
        raise ModelError(f"{path} shrank while it was being read")
    values = raw.view(_NUMBERS.get(dtype, np.uint8))
    return values if flat else values.reshape(stop - start, -1)


def _checked_name(name: str) -> str:
    if len(name) > 256 or not name.isprintable():
        raise ValueError("a name in its header is not text")
    return name


class _Header(gguf.GGUFReader):
    """The package's reader believes every size in a file, and takes seconds over a vocabulary. This one does not."""

    def __init__(self, path: Path) -> None:
        self._path, self._items = path, 0
        self.by_name: dict[str, Tensor] = {}
        super().__init__(path)
        self.values = {
            _checked_name(name): field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()
            for name, field in self.fields.items()
        }

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise ValueError("its header runs past its end")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than {MAX_HEADER_BYTES >> 20} MiB")

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._check_end(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        if max(count, self.fields["GGUF.tensor_count"].contents()) > MAX_ENTRIES:
            raise ValueError(f"its header claims more than {MAX_ENTRIES} settings or tensors")
        return super()._build_fields(offs, count)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        """A list comes as one array."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12).tobytes())
        self._items += count
        if self._items > MAX_LIST_ITEMS or kind == GGUFValueType.ARRAY:
            raise ValueError(f"its lists are nested, or claim more than {MAX_LIST_ITEMS} items")
        if kind == GGUFValueType.STRING:
            values, end = self._strings(orig_offs + 12, count)
        else:
            values = self._get(orig_offs + 12, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            end = orig_offs + 12 + values.nbytes
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY]

    def _strings(self, end: int, count: int) -> tuple[NDArray[Any], int]:
        data, strings = self.data[:MAX_HEADER_BYTES].data, []
        for _ in range(count):
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little")
            if end > len(data):
                self._check_end(end)
            strings.append(str(data[start:end], "utf-8"))
        return np.array(strings, object), end

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        end, fields = super()._build_tensor_info(offs, count)
        return np.int64(end), fields  # type: ignore[return-value]  # or the padding is added in 32 bits

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        end = 0
        for field in sorted(fields, key=lambda field: int(field.parts[-1][0])):
            name, (*_, sizes, raw_type, place) = _checked_name(field.name), field.parts
            if int(raw_type[0]) not in gguf.GGML_QUANT_SIZES:
                raise ValueError(f"the tensor {name} has the unknown type {raw_type[0]}")
            kind = gguf.GGMLQuantizationType(raw_type[0])
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if not 1 <= len(sizes) <= 4 or not sizes.all() or int(sizes[0]) % block or name in self.by_name:
                raise ValueError(f"the tensor {name} has an impossible shape, or comes twice")
            shape, offset = tuple(sizes[::-1].tolist()), int(start_offs) + int(place[0])
            if offset < end:
                raise ValueError(f"the tensor {name} overlaps another")
            end = offset + math.prod(shape) // block * block_bytes
            if end > len(self.data):
                raise ValueError(f"it has {len(self.data)} bytes, and the tensor {name} ends at byte {end}")
            read = partial(_read_rows, self._path, offset, (end - offset) // shape[0], kind.name, len(shape) == 1)
            self.by_name[name] = Tensor(name, kind.name, shape, read)


def _read_header(path: Path) -> _Header:
    with path.open("rb") as file:
        start = file.read(4)
    if start != b"GGUF":
        raise ModelError(f"{path} is not a GGUF file; give one, or the folder that holds config.json and safetensors")
    try:
        return _Header(path)
    except (ValueError, KeyError) as error:
        raise ModelError(f"{path} is truncated, damaged or of a kind that is not read: {str(error)[:300]}") from None


class GgufFile:
    def __init__(self, name: str, fetch: Callable[[str], Path]) -> None:
        """Any part of a split file stands for all. `fetch` finds a file by its name."""
        names = [name]
        if (match := _PART.fullmatch(name)) and 0 < int(match[2]) <= MAX_PARTS:
            names = [f"{match[1]}-{part:05}-of-{match[2]}{match[3]}" for part in range(1, int(match[2]) + 1)]
        paths = [fetch(name) for name in names]
        by_name: dict[str, Tensor] = {}
        for number, path in enumerate(paths):
            header = _read_header(path)
            settings = Metadata(header.values, f"{path.name}: ")
            # llama.cpp writes a count of 0 into a file that it has merged.
            if (settings.get("split.no", 0), settings.get("split.count") or 1) != (number, len(paths)):
                raise ModelError(
                    f"{path} is not the part of a split model that its name says; "
                    "the parts lie side by side, named like model-00001-of-00003.gguf"
                )
            if not number:
                self.settings = settings
            by_name |= header.by_name
        self.tensors = Tensors(paths, by_name)
