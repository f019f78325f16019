"""Writes prefixes on a thread of its own, within the limit of their size."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from forerun import storage
from forerun.core.prefixes import replaces
from forerun.runtime.disk_cache.folder import (
    HEADER_BYTES,
    MOST_PREFIXES,
    PrefixFolder,
    root,
    stored_folders,
    writers_lock,
)
from forerun.runtime.disk_cache.manifest import Manifest, Pieces

_BUSY_SHARE = 0.01  # of a core, while the engine is at work. Its passes wait for any thread that has lost its core
_POLL_SECONDS = 0.02
_SPARE_DISK = 1e9


@dataclass(eq=False)
class _Job:
    folder: PrefixFolder
    manifest: Manifest
    pieces: Pieces
    steps: Iterator[None] = field(init=False)


def _manifest_bytes(manifest: Manifest) -> int:
    """At most. It lists each token up to three times, and each piece twice."""
    return 1000 + 27 * len(manifest.prefix.tokens) + 9 * len(manifest.prefix.made_for) + 100 * len(manifest.sizes)


class PrefixWriter:
    def __init__(self, most_bytes: float, most_waiting_bytes: float, is_busy: Callable[[], bool]) -> None:
        """What waits to be written keeps its memory, so past `most_waiting_bytes` the oldest is given up."""
        self._most_bytes, self._most_waiting_bytes, self._is_busy = most_bytes, most_waiting_bytes, is_busy
        self._folders: dict[Path, PrefixFolder] = {}
        self._warned: set[str] = set()
        self.start()

    def start(self) -> None:
        """Also in a forked child, which has none of its parent's threads, and leaves these prefixes to the parent."""
        self.disk_lock, self._jobs_lock = threading.RLock(), threading.Lock()
        self._jobs: list[_Job] = []
        self._has_thread = False

    def folder(self, path: Path) -> PrefixFolder:
        return self._folders.setdefault(path, PrefixFolder(path))

    def add(self, folder: PrefixFolder, manifest: Manifest, pieces: Pieces) -> None:
        new = _Job(folder, manifest, pieces)
        new.steps = self._steps(folder, manifest, pieces)
        with self._jobs_lock:
            jobs = [
                old
                for old in self._jobs
                if not (old.folder is folder and replaces(manifest.prefix, old.manifest.prefix))
            ]
            while jobs and _bytes_held([*jobs, new]) > self._most_waiting_bytes:
                del jobs[0]
            self._jobs, had_thread, self._has_thread = [*jobs, new], self._has_thread, True
        if not had_thread:
            threading.Thread(target=self._run, name="prefixes", daemon=True).start()

    def flush(self) -> None:
        while self._step():
            pass

    def _run(self) -> None:
        start = time.thread_time()
        try:
            while True:
                due = time.monotonic() + (time.thread_time() - start) / _BUSY_SHARE
                while self._jobs and self._is_busy() and time.monotonic() < due:
                    time.sleep(_POLL_SECONDS)
                start = time.thread_time()
                self._step()
                with self._jobs_lock:
                    if not self._jobs:
                        self._has_thread = False
                        return
        except BaseException:
            self._has_thread = False
            raise

    def _step(self) -> bool:
        """Writes one file. False if there was none to write."""
        with self.disk_lock:
            if not (jobs := self._jobs):
                return False
            goes_on = False
            try:
                with storage.if_writable(), writers_lock():
                    goes_on = next(jobs[0].steps, False) is None
            except OSError as error:
                self._warn_once("full", f"a prefix is not stored: {error}")
            finally:
                with self._jobs_lock:
                    self._jobs = [job for job in self._jobs if goes_on or job is not jobs[0]]
            return True

    def _steps(self, folder: PrefixFolder, manifest: Manifest, pieces: Pieces) -> Iterator[None]:
        """The manifest comes first. After a kill it tells which pieces to keep, and those can serve already."""
        if not (fitted := self._make_room(folder, manifest)):
            return
        folder.write_manifest(fitted)
        present = folder.present()
        for name in (name for name in fitted.sizes if name not in present):
            yield
            if not folder.has(fitted):  # it has been wiped, or has had to make room
                return
            folder.write_piece(name, pieces[name])
        if fitted is manifest:
            stored = (one for _, one in folder.manifests())
            folder.keep_only(
                [old for old in stored if old.name == manifest.name or not replaces(manifest.prefix, old.prefix)]
            )

    def _make_room(self, own: PrefixFolder, new: Manifest) -> Manifest | None:
        """Removes the least recently used. Gives as much of the new prefix as is allowed."""
        folders = list(map(self.folder, stored_folders()))
        others = [(used, folder, manifest) for folder in folders for used, manifest in folder.manifests()]
        held = {(folder, name): size for _, folder, manifest in others for name, size in manifest.sizes.items()}
        room = min(self._most_bytes, sum(held.values()) + storage.free_bytes(root()) - _SPARE_DISK) - _manifest_bytes(
            new
        )
        fitting = sum(total <= room for total in accumulate(size + HEADER_BYTES for size in new.sizes.values()))
        if fitting < len(new.sizes):
            self._warn_once(
                "large", "a prompt's cache is larger than --disk-cache-gb or the disk allows, so it is not stored whole"
            )
            new = replace(new, sizes=dict(list(new.sizes.items())[:fitting]))
            if new.model.usable(new.model.length, set(new.sizes)) < max(new.prefix.earliest, 1):
                return None
        claimed = {(own, name) for name in new.sizes}
        room -= sum(new.sizes.values()) + HEADER_BYTES * len(new.sizes)
        kept: dict[PrefixFolder, list[Manifest]] = {folder: [] for folder in folders} | {own: [new]}
        for _, folder, manifest in sorted(others, key=lambda other: -other[0])[: MOST_PREFIXES - 1]:
            more = {
                (folder, name): size + HEADER_BYTES
                for name, size in manifest.sizes.items()
                if (folder, name) not in claimed
            }
            if (room := room - sum(more.values()) - _manifest_bytes(manifest)) < 0:
                break
            claimed.update(more)
            kept[folder].append(manifest)
        for folder, manifests in kept.items():
            folder.keep_only(manifests)
        return new

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(message, stacklevel=2)


def _bytes_held(jobs: list[_Job]) -> int:
    return sum({piece.ctypes.data: piece.nbytes for job in jobs for piece in job.pieces.values()}.values())
