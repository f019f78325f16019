"""The files of stored prefixes. There is a folder for each model, kind of cache and API key."""

import os
import re
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from forerun import storage
from forerun.ownership import PIECE, PREFIX, PREFIX_FOLDER, Kind
from forerun.runtime.disk_cache.manifest import Bytes, Manifest

_MAGIC = b"forerun prefix 1\n"
_CHECKSUM_BYTES = 16
HEADER_BYTES = len(_MAGIC) + _CHECKSUM_BYTES
_MOST_MANIFEST_BYTES = 1 << 29
MOST_PREFIXES = 4096  # in all. Each is compared with every long prompt of its folder's


def root() -> Path:
    return storage.home() / "prefixes"


def writers_lock() -> AbstractContextManager[Any]:
    """One for all folders, since they share one limit."""
    return storage.locked(root() / "writers")


def _header(name: str, content: bytes | Bytes) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())  # a file under another's name is damaged too
    checksum.update(memoryview(content))  # type: ignore[arg-type]
    return _MAGIC + checksum.digest()


class PrefixFolder:
    """Readers take no lock: a file is whole or absent, and its checksum shows anything else."""

    def __init__(self, path: Path) -> None:
        self.path, self._pieces = path, path / "pieces"
        self._manifests: dict[tuple[str, int], Manifest | None] = {}  # by name and inode
        self._damaged: set[str] = set()  # pieces that are to be written again

    def manifests(self) -> list[tuple[int, Manifest]]:
        """Each with the time of its last use."""
        known, found, self._manifests = self._manifests, [], {}
        for path in self.path.glob("*.prefix"):
            with suppress(OSError):
                stat = path.stat()
                key = path.stem, stat.st_ino
                self._manifests[key] = manifest = known.get(key) or self._read_manifest(path)
                found += [(stat.st_mtime_ns, manifest)] if manifest else []
        return found

    def present(self) -> set[str]:
        with suppress(OSError):
            return {name[:-6] for name in os.listdir(self._pieces) if name.endswith(".piece")} - self._damaged
        return set()

    def has(self, manifest: Manifest) -> bool:
        return self._place_of(manifest).exists()

    def touch(self, manifest: Manifest) -> None:
        with suppress(OSError):
            os.utime(self._place_of(manifest))

    def read_piece(self, name: str, into: Bytes) -> bool:
        with suppress(OSError), (self._pieces / f"{name}.piece").open("rb") as file:
            header = file.read(HEADER_BYTES)
            if file.readinto(into) == into.nbytes and header == _header(name, into):  # type: ignore[arg-type]
                return True
        self._damaged.add(name)
        return False

    def write_piece(self, name: str, content: Bytes) -> None:
        self._write(self._pieces / f"{name}.piece", PIECE, content)
        self._damaged.discard(name)

    def write_manifest(self, manifest: Manifest) -> None:
        for folder in self.path, self._pieces:
            folder.mkdir(mode=0o700, exist_ok=True)
        self._write(self._place_of(manifest), PREFIX, np.frombuffer(manifest.encoded(), np.uint8))

    def keep_only(self, manifests: list[Manifest]) -> None:
        """Also sweeps up what a killed writer left. The caller holds the writers' lock."""
        for folder, kind, kept in (
            (self.path, PREFIX, {manifest.name for manifest in manifests}),
            (self._pieces, PIECE, {name for manifest in manifests for name in manifest.sizes}),
        ):
            for path in folder.glob("*.*"):
                name, ending = path.name.split(".")[:2]
                if name not in kept:
                    storage.discard(folder / f"{name}.{ending}", kind)
        for folder in () if manifests else (self._pieces, self.path):
            with suppress(OSError):
                folder.rmdir()

    def bytes(self) -> int:
        files = (self.path, PREFIX), (self._pieces, PIECE)
        return sum(storage.size(path, kind) for folder, kind in files for path in storage.written(folder, kind))

    def _place_of(self, manifest: Manifest) -> Path:
        return self.path / f"{manifest.name}.prefix"

    def _read_manifest(self, path: Path) -> Manifest | None:
        with suppress(ValueError, KeyError, TypeError):
            data = storage.read_at_most(path, _MOST_MANIFEST_BYTES)
            if data[:HEADER_BYTES] == _header(path.stem, content := data[HEADER_BYTES:]):
                return Manifest.decoded(content)
        return None

    def _write(self, path: Path, kind: Kind, content: Bytes) -> None:
        with storage.replacing(path, kind, durable=False) as file:
            file.write(_header(path.stem, content))
            file.write(content.data)


def stored_folders(label: str = "*") -> list[Path]:
    """A link is not followed."""
    found = (path for path in root().glob(f"{label}.*") if re.fullmatch(PREFIX_FOLDER, path.name, re.ASCII))
    return sorted(path for path in found if path.is_dir() and not (path.is_symlink() or (path / "pieces").is_symlink()))


def clear_folder(path: Path) -> None:
    with writers_lock():
        PrefixFolder(path).keep_only([])
