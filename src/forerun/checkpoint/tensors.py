"""A model's tensors, read a few rows at a time, whatever files hold them."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from forerun.checkpoint.source_file import SourceFile
from forerun.errors import ModelError, UnreadError

FLOATS = ("F32", "F16", "BF16")
# GGUF's types: those that the kernels read, and those that are first decoded.
REPACKED = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
WIDENED = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4")
QUANTISED = REPACKED + WIDENED
_ROWS_COMPARED = 1024  # at once
NUMBERS: dict[str, DTypeLike] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": np.uint16,
    "I32": np.int32,
    "I64": np.int64,
    "U8": np.uint8,
}


@dataclass(frozen=True)
class Tensor:
    name: str  # in its file
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # the rows in a range: as numbers, or as bytes if they are quantised

    @classmethod
    def stored(
        cls, name: str, dtype: str, shape: tuple[int, ...], file: SourceFile, offset: int, size: int
    ) -> "Tensor":
        """The tensor that lies in `size` bytes of a file. The rows of a stack of matrices are counted through."""

        def read(start: int, stop: int) -> NDArray[Any]:
            row_bytes = size // math.prod(shape[:-1] or shape) if size else 0
            values: NDArray[Any] = file.read(offset + start * row_bytes, (stop - start) * row_bytes).view(
                NUMBERS.get(dtype, np.uint8)
            )
            if dtype == "BF16":  # the upper half of a float32
                values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
            return values if len(shape) == 1 else values.reshape(stop - start, -1)

        return cls(name, dtype, shape, read)

    @property
    def stored_bytes(self) -> int:
        """In a GGUF file."""
        import gguf  # slow to import

        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]
        return math.prod(self.shape) // block * block_bytes

    def floats(self, start: int, stop: int) -> NDArray[np.float32]:
        rows = self.read(start, stop)
        if self.dtype in QUANTISED:
            import gguf  # slow to import

            with np.errstate(all="ignore"):  # its reader reports what is not finite
                rows = gguf.dequantize(rows, gguf.GGMLQuantizationType[self.dtype])
        return np.ascontiguousarray(rows, np.float32)


def rounded_to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Ties go to the even. ml_dtypes would do it, but is very slow to import."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)


def _joined(digests: Iterable[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:32]


class Tensors:
    def __init__(
        self, files: list[SourceFile], by_name: Mapping[str, Tensor], metadata: Mapping[str, Any] = {}
    ) -> None:
        self.files, self.by_name, self.metadata = files, by_name, metadata

    @property
    def paths(self) -> list[Path]:
        return [file.whole().path for file in self.files]

    @property
    def stamp(self) -> str:
        """It changes when the files do."""
        return _joined(file.whole().stamp() for file in self.files)

    def digest(self) -> str:
        """Of the files' content, all of which it reads."""
        return _joined(file.whole().digest() for file in self.files)

    def renamed(self, starts: Mapping[str, str | None]) -> "Tensors":
        """Each name's start is replaced, by the first entry that fits. With None, the tensor is left out."""
        by_name = {}
        for name, tensor in self.by_name.items():
            old, new = next((entry for entry in starts.items() if name.startswith(entry[0])), ("", ""))
            if new is not None:
                by_name[new + name.removeprefix(old)] = tensor
        return Tensors(self.files, by_name, self.metadata)

    def without(self, names: Iterable[str]) -> "Tensors":
        left_out = set(names)
        kept = {name: tensor for name, tensor in self.by_name.items() if name not in left_out}
        return Tensors(self.files, kept, self.metadata)

    def dtype(self, name: str, shape: tuple[int, ...]) -> str:
        """The tensor's type, once it is known to exist in this shape and a type that is read."""
        tensor = self.by_name.get(name)
        if tensor is None:
            raise ModelError(f"the weights lack the tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"the tensor {tensor.name} has the shape {tensor.shape}, but the config implies {shape}")
        allowed = FLOATS + QUANTISED if len(shape) > 1 else FLOATS
        if tensor.dtype not in allowed:
            kinds = f"{', '.join(FLOATS)}, and for GGUF's matrices {', '.join(QUANTISED)}"
            raise UnreadError(f"the tensor {tensor.name} is stored as {tensor.dtype}; the types that are read: {kinds}")
        return tensor.dtype

    def check_all_used(self, used: Collection[str]) -> None:
        """A tensor that is not read would be arithmetic left out. RoPE's frequencies follow from the config."""
        for name in sorted(self.by_name.keys() - used):
            if ".rotary_emb." not in f".{name}":
                raise UnreadError(
                    f"the weights hold the tensor {self.by_name[name].name}, which their config does not account for"
                )

    def are_equal(self, first: str, second: str) -> bool:
        one, other = self.by_name[first], self.by_name[second]
        if one.shape != other.shape or len(one.shape) != 2:
            return False
        parts = pairwise([*range(0, one.shape[0], _ROWS_COMPARED), one.shape[0]])
        return all(np.array_equal(one.read(*rows), other.read(*rows)) for rows in parts)

    def integers(self, name: str) -> NDArray[np.signedinteger]:
        tensor = self.by_name.get(name)
        if tensor is None or tensor.dtype not in ("I32", "I64") or len(tensor.shape) != 1:
            raise ModelError(f"the weights lack the tensor {name}, as a list of integers")
        return tensor.read(0, tensor.shape[0])

    def stored_rows(self, name: str, start: int, stop: int) -> NDArray[Any]:
        """As bytes if they are of a type that is repacked, or else as float32."""
        tensor = self.by_name[name]
        return tensor.read(start, stop) if tensor.dtype in REPACKED else tensor.floats(start, stop)

    def floats(self, name: str) -> NDArray[np.float32]:
        return self.by_name[name].floats(0, self.by_name[name].shape[0])

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return self.finite(name, (size,))

    def finite(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        self.dtype(name, shape)
        values = self.floats(name)
        if not np.isfinite(values).all():
            raise ModelError(f"the tensor {self.by_name[name].name} holds a value that is not finite")
        return values
