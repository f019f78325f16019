"""Reading a model's file that another program may be writing."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError


class SourceFile:
    """Every read sees one version of the file, or raises. It is never mapped, as a truncation would be a SIGBUS."""

    def __init__(self, path: Path) -> None:
        stat = path.stat()
        self.path, self.size = path, stat.st_size
        self.version = stat.st_size, stat.st_mtime_ns

    def whole(self) -> "SourceFile":
        """The file on this machine."""
        return self

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        data = np.empty(count, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                found, stat = file.readinto(data.data), os.fstat(file.fileno())
        except OSError as error:
            raise ModelError(f"{self.path} cannot be read: {error.strerror}") from None
        if found < count or (stat.st_size, stat.st_mtime_ns) != self.version:
            raise ModelError(f"{self.path} changed while it was being read; load the model again")
        return data
