"""The file of converted weights: a header, the parts, and a trailer by which a later change to it shows."""

import mmap
import os
import struct
import sys
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from forerun import _native, storage
from forerun.errors import ModelError, ModelLostError
from forerun.ownership import WEIGHTS

_TRAILER = struct.Struct("<QI")  # the file's time of modification in seconds, and the CRC-32 of all before


def with_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    if sys.platform == "linux":
        with suppress(OSError):  # only a hint
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def write_weights(path: Path, chunks: Iterable[memoryview]) -> None:
    # Dated back, so that any later write moves the time, even where it is kept in steps of two seconds.
    checksum, modified = 0, int(time.time()) // 2 * 2 - 2
    with storage.replacing(path, WEIGHTS, modified=modified) as file:
        for chunk in chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(_TRAILER.pack(modified, checksum))


def _open_for_mapping(path: Path) -> int:
    """Windows can keep writers out. Elsewhere `reading` finds what they have done."""
    if sys.platform == "win32":
        from forerun.windows import open_unchangeable

        return open_unchangeable(path)
    return os.open(path, os.O_RDONLY)


class MappedWeights:
    """Raises a ModelError unless the file has this header and size, and is as it was written."""

    def __init__(self, path: Path, header: bytes, size: int) -> None:
        self._path, self._descriptor = path, _open_for_mapping(path)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # passes may go on while Python exits
        self._stat, self._changed = os.fstat(self._descriptor), False
        with open(self._descriptor, "rb", buffering=0, closefd=False) as file:
            start = file.read(len(header))
            file.seek(size)
            trailer = file.read(_TRAILER.size + 1)
        if len(trailer) != _TRAILER.size or start != header:
            raise ModelError(f"{path} does not hold this model's converted weights")
        modified, self._checksum = _TRAILER.unpack(trailer)
        try:
            mapping = mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ)
        except ValueError:
            raise ModelError(f"{path} was truncated while it was being opened") from None
        self.bytes = np.frombuffer(with_huge_pages(mapping), np.uint8)
        self._guard = _native.MappingGuard(self.bytes)
        # A copy that did not keep the time is still good.
        if self._stat.st_mtime != modified and zlib.crc32(self.bytes.data) != self._checksum:
            raise ModelError(f"{path} is damaged")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around every use of the bytes. Raises in the end if they may not have been the weights."""
        _native.catch_bus_errors()
        try:
            yield
        finally:
            self._changed = self._changed or self._has_changed() or self._guard.lost
            if self._changed:
                raise ModelLostError(
                    f"{self._path} was overwritten, truncated or unreadable while in use; load the model again"
                )

    def _has_changed(self) -> bool:
        old, new = self._stat, os.fstat(self._descriptor)
        if (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
            return True
        # Deleting the file or renaming another over it changes its links, and leaves these bytes alone. Anything
        # else that moves ctime is as harmless as chmod, or a write that put the time back, as `cp -p` does.
        suspect = new.st_ctime_ns != old.st_ctime_ns and new.st_nlink == old.st_nlink
        if suspect and zlib.crc32(self.bytes.data) != self._checksum:
            with suppress(OSError):
                os.utime(self._descriptor)  # or the next start would trust the file
            return True
        self._stat = new
        return False
