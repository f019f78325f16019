"""Where Forerun keeps its state, and how it writes there."""

import errno
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs
from filelock import FileLock

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_IN_USE_SECONDS = 2  # readers of small files, and virus scanners, are done by then
_unwritable_homes: set[Path] = set()


class FileInUseError(OSError):
    """Windows neither replaces nor deletes a file that a program has open."""


def home() -> Path:
    chosen = os.environ.get("FORERUN_HOME")
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_path("forerun", appauthor=False)))


def free_bytes(path: Path) -> int:
    """On the disk that a path lies on, or would."""
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if os.path.exists(place))).free


def gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


@contextmanager
def if_writable() -> Iterator[None]:
    """Around storing what a run can do without. In a home that cannot be written, the rest of the block is skipped.

    The user is warned once for each home. A full disk stays an error, as that is for them to put right.
    """
    try:
        yield
    except FileInUseError as error:
        warnings.warn(f"{error}, so its new version is not stored", stacklevel=3)
    except OSError as error:
        if error.errno in _FULL:
            raise
        if home() not in _unwritable_homes:
            _unwritable_homes.add(home())
            warnings.warn(f"nothing is stored, as {home()} cannot be written (see FORERUN_HOME): {error}", stacklevel=3)


def locked(path: Path, timeout: float = -1) -> FileLock:
    """The lock that a writer of `path` holds. Readers need none."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    return FileLock(path.with_name(path.name + ".lock"), timeout=timeout)


@contextmanager
def replacing(
    path: Path, *, durable: bool = True, mode: int = 0o600, modified: int | None = None
) -> Iterator[BinaryIO]:
    """A private file that takes the place of `path` once it is whole. Hold `locked(path)` meanwhile.

    The temporary name is fixed, so what a killed process leaves is overwritten by the next.
    `durable=False` skips the wait for the disk, for files that carry their own check. `modified` dates it.
    On Windows it is as private as its folder, and a folder made with the mode 0o700 is its owner's alone.
    """
    partial = _partial(path)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if modified is not None:
            with suppress(OSError):  # some file systems keep their own times
                os.utime(partial, (modified, modified))
        _once_free(path, lambda: partial.replace(path))
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say to which file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):  # or it would hide the first error
            partial.unlink()


def publish(path: Path, content: bytes) -> None:
    """Writes a result for the user, whole or not at all, with the usual permissions."""
    with replacing(path, mode=0o666) as file:
        file.write(content)


def written(folder: Path, pattern: str) -> list[Path]:
    """The files that match, and those of which a killed writer left only a part."""
    return sorted({*folder.glob(pattern), *(path.with_suffix("") for path in folder.glob(pattern + ".partial"))})


def size(path: Path) -> int:
    """The bytes of a file, and of what a writer has made of its next version."""
    return sum(version.stat().st_size for version in (path, _partial(path)) if version.exists())


def remove(path: Path) -> None:
    """Deletes a file, and what a killed writer left of its next version."""
    with locked(path):
        discard(path)


def discard(path: Path) -> None:
    """As `remove`, for a file that is written only once, and so has no lock."""
    _once_free(path, lambda: path.unlink(missing_ok=True))
    _partial(path).unlink(missing_ok=True)


def check_replaceable(path: Path) -> None:
    """Raises the FileInUseError that `replacing` would, before its work is done."""
    with suppress(FileNotFoundError):
        _once_free(path, lambda: path.replace(path))


def _once_free(path: Path, change: Callable[[], object]) -> None:
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            change()
            return
        except PermissionError:
            if sys.platform != "win32" or not (path.is_file() and os.access(path, os.W_OK)):
                raise
            if time.monotonic() > deadline:
                raise FileInUseError(f"{path} is in use by a running program") from None
            time.sleep(0.02)


def _partial(path: Path) -> Path:
    return path.with_name(path.name + ".partial")
