"""Where Forerun keeps its state, and how it writes there."""

import errno
import functools
import os
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from forerun.errors import InputError
from forerun.ownership import ForeignFileError, Kind, lock_of, own_versions, writable_target

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_IN_USE_SECONDS = 2  # readers of small files, and virus scanners, are done by then
_unwritable_homes: set[Path] = set()


class FileInUseError(OSError):
    """Windows neither replaces nor deletes a file that a program has open."""


def home() -> Path:
    import platformdirs  # which benchmarks/gpu.py does without

    chosen = os.environ.get("FORERUN_HOME")
    return Path(os.path.expanduser(chosen or platformdirs.user_cache_path("forerun", appauthor=False)))


def free_bytes(path: Path) -> int:
    """On the disk that a path lies on, or would."""
    return shutil.disk_usage(next(place for place in (path, *path.absolute().parents) if os.path.exists(place))).free


def read_at_most(path: Path, most_bytes: int) -> bytes:
    """A pipe tells no size beforehand, so it is refused once it has passed the limit."""
    data = bytearray()
    with path.open("rb") as file:
        while os.fstat(file.fileno()).st_size <= most_bytes >= len(data):
            if not (piece := file.read(1 << 20)):
                return bytes(data)
            data += piece
    raise InputError(f"{path} is larger than the limit of {most_bytes:,} bytes")


def gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


@contextmanager
def if_writable() -> Iterator[None]:
    """Around storing what a run can do without. In a home that cannot be written, the rest of the block is skipped.

    The user is warned once for each home. A full disk stays an error, as that is for them to put right.
    """
    try:
        yield
    except (FileInUseError, ForeignFileError) as error:
        warnings.warn(f"{error}; a new version is not stored", stacklevel=3)
    except OSError as error:
        if error.errno in _FULL:
            raise
        if home() not in _unwritable_homes:
            _unwritable_homes.add(home())
            warnings.warn(f"nothing is stored, as {home()} cannot be written (see FORERUN_HOME): {error}", stacklevel=3)


def locked(path: Path, timeout: float = -1) -> FileLock:
    """The lock that a writer of `path` holds. Readers need none."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    return FileLock(lock_of(path), timeout=timeout)


@contextmanager
def replacing(
    path: Path, kind: Kind, *, durable: bool = True, mode: int = 0o600, modified: int | None = None
) -> Iterator[BinaryIO]:
    """A private file that takes the place of `path` once it is whole. Hold `locked(path)` meanwhile.

    What lies at `path` must be of this kind. The temporary name is fixed, so the next process removes what a killed one
    leaves. `durable=False` skips the wait for the disk, for files that carry their own check. `modified` dates it.
    On Windows it is as private as its folder, and a folder made with the mode 0o700 is its owner's alone.
    """
    target = writable_target(path, kind)
    partial = target.with_name(target.name + kind.partial_suffix)
    try:
        partial.unlink(missing_ok=True)  # it may have other permissions
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if modified is not None:
            with suppress(OSError):  # some file systems keep their own times
                os.utime(partial, (modified, modified))
        _once_free(target, lambda: partial.replace(target))
    except OSError as error:
        if error.errno and not error.filename:  # a failed write does not say to which file
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):  # or it would hide the first error
            partial.unlink()


@contextmanager
def appending(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """A file of the user's that grows, with the usual permissions. Only one process has it at a time."""
    with writable_target(path, kind).open("ab") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                os.lseek(file.fileno(), 1 << 40, os.SEEK_SET)  # nobody could read the byte that is locked
                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise FileInUseError(f"{path} is being written by another process") from None
        yield file


def publish(path: Path, kind: Kind, content: bytes, *, private: bool = False) -> None:
    """Writes a result for the user, whole or not at all, and with the usual permissions unless it is `private`."""
    if is_stream(path):
        path.write_bytes(content)
        return
    with replacing(path, kind, mode=0o600 if private else 0o666) as file:
        file.write(content)


def is_stream(path: Path) -> bool:
    """As /dev/stdout is. It holds nothing that could be lost."""
    return path.is_fifo() or path.is_char_device()


def written(folder: Path, kind: Kind, pattern: str = "*") -> list[Path]:
    """Forerun's files of a kind that match, and those of which a killed writer left only a part."""
    parts = (path.with_suffix("") for path in folder.glob(pattern + kind.partial_suffix))
    return sorted(path for path in {*folder.glob(pattern), *parts} if own_versions(path, kind))


def size(path: Path, kind: Kind) -> int:
    """The bytes of a file, and of what a writer has made of its next version."""
    return sum(version.stat().st_size for version in own_versions(path, kind))


def remove(path: Path, kind: Kind) -> None:
    """Deletes a file, and what a killed writer left of its next version, as far as they are of this kind."""
    versions = own_versions(path, kind)  # before there is a lock, which would prove them
    with locked(path):
        _delete(versions)


def discard(path: Path, kind: Kind) -> None:
    """As `remove`, for a file that has no lock."""
    _delete(own_versions(path, kind))


def _delete(files: list[Path]) -> None:
    for file in files:
        _once_free(file, functools.partial(file.unlink, missing_ok=True))


def clear_folder(folder: Path, *kinds: Kind) -> None:
    """Deletes its files of these kinds, and then the folder if it holds nothing else. A link is not followed."""
    if folder.is_symlink():
        return
    for kind in kinds:
        for path in written(folder, kind):
            discard(path, kind)
    with suppress(OSError):
        folder.rmdir()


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
