"""What Forerun remembers of the hub, for each name that it has been given."""

import json
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from forerun import storage
from forerun.ownership import DOWNLOADS, NOTE, is_as_downloaded


@dataclass
class Note:
    """It is a cache: one that is damaged counts as empty."""

    path: Path
    revision: str | None = None
    files: dict[str, str | None] = field(default_factory=dict)  # where each lies, or None if the hub lacks it
    gguf: str = ""  # the file that a name stands for, if it does not spell one out
    drafter: str = ""  # that comes with the model in its repository

    @classmethod
    def read(cls, label: str) -> "Note":
        path = storage.home() / "models" / f"{label}.json"
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stored = json.loads(path.read_bytes())
            named = (str(stored.get(key, "")) for key in ("gguf", "drafter"))
            return cls(path, stored.get("revision"), dict(stored["files"]), *named)
        return cls(path)

    def write(self) -> None:
        named = {key: name for key, name in (("gguf", self.gguf), ("drafter", self.drafter)) if name}
        stored = {"version": 1, "revision": self.revision, "files": self.files, **named}
        content = json.dumps(stored).encode()
        with suppress(OSError):
            if self.path.read_bytes() == content:
                return
        try:
            with storage.if_writable(), storage.locked(self.path), storage.replacing(self.path, NOTE) as file:
                file.write(content)
        except OSError as error:
            warnings.warn(f"the next start will ask the hub again: {error}", stacklevel=2)

    @property
    def has_weights(self) -> bool:
        """Whether all that it names is still on this machine."""
        paths = list(filter(None, self.files.values()))
        return any(path.endswith((".safetensors", ".gguf")) for path in paths) and all(map(os.path.isfile, paths))

    @property
    def downloads_path(self) -> Path:
        return self.path.with_suffix(".downloads")

    @property
    def downloads(self) -> set[Path]:
        """The files of the hub's cache that Forerun put there for this name, and that are still as it left them."""
        with suppress(OSError, ValueError, TypeError):
            listed = map(Path, json.loads(self.downloads_path.read_bytes()))
            return {file for file in listed if is_as_downloaded(file, self.downloads_path)}
        return set()

    def add_download(self, file: Path) -> None:
        path = self.downloads_path
        with (
            suppress(OSError),
            storage.if_writable(),
            storage.locked(path),
            storage.replacing(path, DOWNLOADS) as written,
        ):
            written.write(json.dumps(sorted(map(str, {*self.downloads, file}))).encode())


def all_notes() -> list[Note]:
    """Also those of a download whose model never loaded."""
    paths = (path for kind in (NOTE, DOWNLOADS) for path in storage.written(storage.home() / "models", kind))
    return [Note.read(label) for label in sorted({path.stem for path in paths})]


def files_of_others(folder: Path) -> set[Path]:
    """Those in a folder of the hub's cache that another program has put there."""
    return {path for path in folder.rglob("*") if path.is_file()}.difference(*(note.downloads for note in all_notes()))
