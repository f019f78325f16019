"""A model's weights in the kernels' layout: converted once and mapped ever after, or else converted into memory."""

import hashlib
import mmap
import os
import sys
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun import _native, storage
from forerun.backends.native.packed import PackedParts
from forerun.backends.native.parts import Part
from forerun.backends.native.plan import Parts
from forerun.backends.native.room import check_memory, goes_on_disk
from forerun.backends.native.weights_file import MappedWeights, with_huge_pages, write_weights
from forerun.checkpoint.findings import remembered
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError
from forerun.models.config import ModelConfig
from forerun.ownership import WEIGHTS
from forerun.progress import progress_bar

_MAGIC = b"forerun weights 3\n"  # a new layout or quantiser takes a new number, and old files are made again
_ALIGNMENT = 4096


def stored_weights(label: str = "*") -> list[Path]:
    return storage.written(storage.home() / "weights", WEIGHTS, f"{label}-*")


class PackedWeights(PackedParts):
    def __init__(
        self,
        label: str,
        variant: str,
        parts: Parts,
        tensors: Tensors,
        cpu: _native.Cpu,
        progress: bool,
        place: str,
        beside: float = 0,
    ) -> None:
        """`variant` tells apart the copies of the model with this label. `place` is the option `converted`.

        A drafter's weights must fit in memory `beside` so many bytes of its model's.
        """
        self._label, self._parts, self._tensors = label, parts, tensors
        self.drafter_bytes = 0  # of the networks that have been loaded beside these
        offsets: dict[str, int] = {}
        self._size = _ALIGNMENT
        for name, part in self._parts.items():
            offsets[name] = self._size
            self._size += part.size + -part.size % _ALIGNMENT
        check_memory(int(self.bytes_read(1)), self._size, place, beside)
        for file in tensors.files:
            file.whole()  # downloads it, now that it is known to fit
        self.path = storage.home() / "weights" / f"{label}-{variant}.bin"
        mapped = None if place == "memory" else self._find()
        if not mapped and goes_on_disk(self.path, self._size, place):
            mapped = self._store(cpu, progress)
        self.bytes = mapped.bytes if mapped else self._in_memory(cpu, progress)
        # Whatever computes with the weights does so within this.
        self.reading: Callable[[], AbstractContextManager[None]] = mapped.reading if mapped else nullcontext
        super().__init__(
            self._parts, {name: self.bytes[offsets[name] :][: part.size] for name, part in self._parts.items()}
        )

    def bytes_read(self, share: float) -> float:
        """By a pass that reads this share of the experts. Embeddings that are not also the head are left out."""
        return sum(
            part.size * (share if isinstance(part, Part) and part.experts else 1)
            for name, part in self._parts.items()
            if not name.endswith("embedding")
        )

    def key_with(self, config: ModelConfig) -> str:
        """It changes with anything in these weights or their config that could change a bit of what they compute."""
        # Weights without a label are small, and are not stored, so nothing remembers their digest.
        weights = self._header.hex() if self._label else self._tensors.digest()
        return hashlib.sha256(repr((weights, config.arithmetic, _native.KERNELS_DIGEST)).encode()).hexdigest()

    @cached_property
    def _header(self) -> bytes:
        """A stored copy is known by the content of the model's files: other weights may have their size and date."""
        source = remembered(self._label, self._tensors, "digest", self._tensors.digest)
        return _MAGIC + hashlib.sha256(repr((source, self._parts)).encode()).digest()

    def _find(self) -> MappedWeights | None:
        if not os.path.isfile(self.path):
            return None
        with suppress(OSError, ModelError):
            return MappedWeights(self.path, self._header, self._size)
        return None

    def _store(self, cpu: _native.Cpu, progress: bool) -> MappedWeights | None:
        with storage.if_writable(), storage.locked(self.path):
            if mapped := self._find():  # another process got there first
                return mapped
            storage.check_replaceable(self.path)
            with closing(self._convert(self._header, cpu, progress)) as chunks:  # clears the bar before any error
                write_weights(self.path, chunks)
            return MappedWeights(self.path, self._header, self._size)
        return None

    def _in_memory(self, cpu: _native.Cpu, progress: bool) -> NDArray[np.uint8]:
        # Private memory gets huge pages. On Windows it would be charged twice.
        memory = with_huge_pages(
            mmap.mmap(-1, self._size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
        )
        for chunk in self._convert(b"", cpu, progress):
            memory.write(chunk)
        return np.frombuffer(memory, np.uint8)

    def _convert(self, header: bytes, cpu: _native.Cpu, progress: bool) -> Generator[memoryview, None, None]:
        yield memoryview(header.ljust(_ALIGNMENT, b"\0"))
        with progress_bar(
            "Converting weights", progress, total=self._size, unit="B", unit_scale=True, leave=False
        ) as bar:
            for part in self._parts.values():
                yield part.pack(self._tensors, cpu).data
                yield memoryview(bytes(-part.size % _ALIGNMENT))
                bar.update(part.size)
