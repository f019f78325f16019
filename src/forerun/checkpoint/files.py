"""A model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun import storage
from forerun.checkpoint.hub import Repository
from forerun.checkpoint.source_file import SourceFile
from forerun.errors import InputError, ModelError

if TYPE_CHECKING:
    from forerun.checkpoint.gguf_file import GgufFile

_WORD = r"\w[\w.-]{0,95}"
_REPOSITORY = re.compile(f"({_WORD}/)?{_WORD}", re.ASCII)
_FILE_ON_HUB = re.compile(rf"({_WORD}/{_WORD})/((?:{_WORD}/){{0,8}}\w[\w.+-]{{0,200}}\.gguf)", re.ASCII | re.IGNORECASE)


def label_of(model: str | Path) -> str:
    """What files stored for a model are called. It needs no network."""
    path = Path(os.path.expanduser(model))
    place = str(path.resolve()) if os.path.exists(path) else str(model)
    name = re.sub(r"[^\w.-]", "_", path.name if os.path.isfile(path) else Path(place).name, flags=re.ASCII)[:64]
    return f"{name}-{hashlib.sha256(ascii(place).encode()).hexdigest()[:12]}"


def is_gguf(model: str | Path) -> bool:
    """Any file is taken for one, as Ollama's have no ending."""
    path = os.path.expanduser(model)
    return os.path.isfile(path) or (not os.path.isdir(path) and bool(_FILE_ON_HUB.fullmatch(str(model))))


class ModelFiles:
    def __init__(
        self, model: str | Path, kind: str = "model", config: str = "config.json", revision: str | None = None
    ) -> None:
        self.name, self._kind, self._config = str(model), kind, config
        path = Path(os.path.expanduser(model))
        self._folder = path if self.name and os.path.isdir(path) else None
        self._repository, self._gguf_name = self.name, ""
        self.label = label_of(model)
        self.public_name = path.resolve().name if self._folder else self.name  # says nothing of this machine
        self._hub: Repository | None = None
        if os.path.isfile(path):
            if kind != "model":
                raise ModelError(f"{self.name} is a file; give the folder that holds {config} and the safetensors")
            self._folder, self._gguf_name, self.public_name = path.parent, path.name, path.name
        if self._folder:
            if revision is not None:
                raise InputError(f"a revision is for a model on the hub, and {self.name} lies on this machine")
            return
        if isinstance(model, str) and (match := _FILE_ON_HUB.fullmatch(model)):
            self._repository, self._gguf_name = match.groups()
        elif self.name.lower().endswith(".gguf"):
            raise ModelError(f"there is no file {self.name}; one on the hub is named as owner/name/file.gguf")
        elif isinstance(model, Path) or not _REPOSITORY.fullmatch(self.name):
            raise ModelError(f"{self.name!r} is neither a folder nor a name on the hub, of the form owner/name")
        self._hub = Repository(self._repository, revision, storage.home() / "models" / f"{self.label}.json")

    @cached_property
    def gguf(self) -> "GgufFile | None":
        """The model, if it is a GGUF file."""
        if not self._gguf_name:
            return None
        from forerun.checkpoint.gguf_file import GgufFile  # slow to import

        return GgufFile(self._gguf_name, self.open)

    def find(self, name: str) -> Path | None:
        if self._hub:
            return self._hub.find(name)
        return self._folder / name if self._folder and (self._folder / name).is_file() else None

    def has(self, name: str) -> bool:
        return (self._hub.locate(name) if self._hub else self.find(name)) is not None

    def open(self, name: str) -> SourceFile:
        """A file of weights. On the hub, it is not downloaded yet."""
        if file := self._hub.open(name) if self._hub else SourceFile(self.require(name)):
            return file
        raise self.missing(name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.missing(name)

    def missing(self, name: str) -> ModelError:
        if self._hub and self._hub.trouble:
            return self._hub.out_of_reach(name)
        if self._gguf_name:
            return ModelError(f"{self._folder or f'the hub repository {self._repository}'} has no {name}")
        if name != self._config:
            return ModelError(f"{self.name} has no {name}")
        if not self._folder:
            advice = "; name a GGUF file as owner/name/file.gguf" if "gguf" in self.name.lower() else ""
            cause = f"it is not a folder, and the hub has no {name} for it{advice}"
            return ModelError(f"unknown {self._kind} {self.name}: {cause}")
        example = min(self._folder.glob("*.[gG][gG][uU][fF]"), default=None)
        return ModelError(f"{self.name} has no {name}" + (f"; name one file, such as {example}" if example else ""))

    def read_json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        path = self.require(name) if required else self.find(name)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{path} does not hold a JSON object")
        return content

    def remember(self) -> None:
        """Notes the hub's answers. Called once the model has loaded, so that no failure is remembered."""
        if self._hub:
            self._hub.remember()
