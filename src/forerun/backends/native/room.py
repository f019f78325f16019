"""Whether converted weights fit this machine, and whether they go on its disk."""

import os
import warnings
from pathlib import Path

from forerun import storage
from forerun.backends.native.cpu import memory_bytes
from forerun.errors import ModelError
from forerun.storage import gb

LARGEST_UNASKED = 8e9  # bytes of a copy that is stored without the user's say
SPARE_DISK = 1e9
_SPARE_MEMORY = 2e8  # for the process itself


def check_memory(resident: int, size: int, place: str, beside: float = 0) -> None:
    """Of a mapped file, only the `resident` bytes must fit, and the user may have the rest paged in and out."""
    needed, memory = (size if place == "memory" else resident) + beside + _SPARE_MEMORY, memory_bytes()
    if place != "disk" and needed > memory:
        advice = "--converted disk reads it from the disk as it is needed, which is slow"
        what = "with its drafter, the model" if beside else "the model"
        raise ModelError(f"{what} needs {gb(needed)} of memory, and this machine has {gb(memory)}; {advice}")


def goes_on_disk(path: Path, size: int, place: str) -> bool:
    if place == "memory":
        return False
    free = storage.free_bytes(path)
    if place == "disk":
        if size > free:
            advice = "--converted memory keeps no copy"
            raise ModelError(f"the converted weights need {gb(size)}, and {path.parent} has {gb(free)} free; {advice}")
        return True
    if size <= free - SPARE_DISK and (size <= LARGEST_UNASKED or os.path.exists(path)):  # an outdated copy is a say
        return True
    check_memory(size, size, "memory")
    warnings.warn(
        f"the weights are converted into memory at each start. --converted disk keeps a copy of {gb(size)} in "
        f"{path.parent}, which has {gb(free)} free; --converted memory goes on like this, without a warning",
        stacklevel=2,
    )
    return False
