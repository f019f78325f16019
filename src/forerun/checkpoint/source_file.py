"""Reading a model's file that another program may be writing."""

import hashlib
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError

_SAMPLES, _SAMPLE_BYTES = 32, 1024
_HASHED_AT_ONCE = 8 << 20


class SourceFile:
    """Every read sees one version of the file, or raises. It is never mapped, as a truncation would be a SIGBUS."""

    is_here = True  # on this machine

    def __init__(self, path: Path) -> None:
        stat = path.stat()
        self.path, self.size = path, stat.st_size
        self._version = stat.st_size, stat.st_mtime_ns
        self._identity = stat.st_ino, stat.st_ctime_ns

    def whole(self) -> "SourceFile":
        """The file on this machine."""
        return self

    def stamp(self) -> str:
        """Quick. It changes with the content, and also when the file is only copied or touched.

        The samples are for images in which every file's times and number are fixed.
        """
        stamp = hashlib.sha256(repr((self._version, self._identity)).encode())
        for start in range(0, self.size, self.size // _SAMPLES + 1):
            stamp.update(self.read(start, min(_SAMPLE_BYTES, self.size - start)).data)
        return stamp.hexdigest()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for start in range(0, self.size, _HASHED_AT_ONCE):
            digest.update(self.read(start, min(_HASHED_AT_ONCE, self.size - start)).data)
        return digest.hexdigest()

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(count, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                found, stat = file.readinto(data.data), os.fstat(file.fileno())
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}") from None
        if found < count or (stat.st_size, stat.st_mtime_ns) != self._version:
            raise ModelError(f"{self.path} changed while it was being read; load the model again")
        return data
