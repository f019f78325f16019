"""The file of packed weights: written once, and mapped into memory ever after."""

import contextlib
import hashlib
import mmap
from pathlib import Path
from typing import BinaryIO

import numpy as np

from forerun import _native, storage
from forerun.backends.native.parts import PackedParts
from forerun.backends.native.plan import plan_parts
from forerun.checkpoint.tensors import Tensors
from forerun.models.checkpoint import Checkpoint

_MAGIC = b"forerun weights 1\n"  # a new layout or quantiser takes a new number, and old files are made again
_ALIGNMENT = 4096


def stored_weights(label: str = "*") -> list[Path]:
    return storage.written(storage.home() / "weights", f"{label}-*.bin")


class PackedWeights(PackedParts):
    def __init__(self, checkpoint: Checkpoint, quant: str, cpu: _native.Cpu, progress: bool) -> None:
        self._parts = plan_parts(checkpoint, quant)
        offsets: dict[str, int] = {}
        self._size = _ALIGNMENT
        for name, part in self._parts.items():
            offsets[name] = self._size
            self._size += part.size + -part.size % _ALIGNMENT
        tensors = checkpoint.tensors
        self._header = _MAGIC + hashlib.sha256(repr((tensors.revision, self._parts)).encode()).digest()
        self.path = storage.home() / "weights" / f"{checkpoint.files.label}-{quant}.bin"
        if not self._is_current():
            with storage.locked(self.path):
                if not self._is_current():  # another process may have got there first
                    with storage.replacing(self.path) as file:
                        self._convert(tensors, cpu, file, progress)
        with self.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), self._size, prot=mmap.PROT_READ)
        with contextlib.suppress(AttributeError, OSError):  # only a hint, and only on Linux
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self.bytes = np.frombuffer(mapping, np.uint8)
        super().__init__(
            self._parts, {name: self.bytes[offsets[name] :][: part.size] for name, part in self._parts.items()}
        )

    @property
    def bytes_per_pass(self) -> int:
        """A pass reads every weight, but only a few rows of an embedding that is not also the head."""
        return sum(part.size for name, part in self._parts.items() if name != "embedding")

    def _is_current(self) -> bool:
        if not self.path.is_file() or self.path.stat().st_size != self._size:
            return False
        with self.path.open("rb") as file:
            return file.read(len(self._header)) == self._header

    def _convert(self, tensors: Tensors, cpu: _native.Cpu, file: BinaryIO, progress: bool) -> None:
        from tqdm import tqdm

        with tqdm(
            desc="Converting weights", total=self._size, unit="B", unit_scale=True, disable=not progress, leave=False
        ) as bar:
            bar.update(file.write(self._header.ljust(_ALIGNMENT, b"\0")))
            for part in self._parts.values():
                bar.update(file.write(part.pack(tensors, cpu).data) + file.write(bytes(-part.size % _ALIGNMENT)))
