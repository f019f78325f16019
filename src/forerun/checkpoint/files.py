"""A model's files, on this machine or on the Hugging Face hub."""

import json
import os
from contextlib import suppress
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.checkpoint.companions import choose_companion
from forerun.checkpoint.hub import Repository
from forerun.checkpoint.names import (
    DRAFTER_KINDS,
    HubName,
    LocalName,
    choose_gguf,
    gguf_drafters,
    gguf_models,
    label_beside,
    listed,
    parse_name,
    what_ollama_has,
)
from forerun.checkpoint.notes import Note
from forerun.checkpoint.ollama import OllamaModel
from forerun.checkpoint.source_file import SourceFile
from forerun.errors import ModelError

if TYPE_CHECKING:
    from forerun.checkpoint.gguf_file import GgufFile

CONFIG, WHOLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"


def known_as(model: str | Path) -> LocalName | HubName:
    """With the GGUF file that the name has come to stand for. It needs no network."""
    name = parse_name(model)
    if isinstance(name, LocalName):
        return _within(name)
    return name.with_file(file) if (file := Note.read(name.label).gguf) else name


def _within(name: LocalName) -> LocalName:
    """A folder that holds only GGUF files stands for one of them."""
    folder = name.path
    if os.path.isdir(folder) and not any(os.path.exists(folder / file) for file in (WHOLE, INDEX)):
        files = os.listdir(folder)
        models = gguf_models(files, local=True) or gguf_drafters(files, local=True)
        return LocalName(folder / choose_gguf(models, "", str(folder))) if models else name
    return name


def names_gguf(model: str | Path, revision: str | None) -> bool:
    """Whether the name alone shows it. Any file is taken for one, as Ollama's have no ending."""
    name = parse_name(model, revision)
    return os.path.isfile(name.path) if isinstance(name, LocalName) else bool(name.file or name.tag)


class ModelFiles:
    def __init__(
        self,
        model: str | Path,
        kind: str = "model",
        config: str = CONFIG,
        revision: str | None = None,
        *,
        refresh: bool = False,
    ) -> None:
        """A folder of this `kind` holds `config`. With `refresh`, the hub is asked for its newest revision."""
        self.name, self._kind, self._config = str(model), kind, config
        self._folder: Path | None = None
        self._hub: Repository | None = None
        self._alias: Note | None = None
        self._within = ""  # the folder of a drafter that comes with a model
        self.ollama: OllamaModel | None = None
        name = parse_name(model, revision)
        if isinstance(name, LocalName):
            name = name if config != CONFIG and os.path.isfile(name.path / config) else _within(name)
            path, self.ollama = name.path, name.ollama
            self._folder, self._gguf_name = (path, "") if os.path.isdir(path) else (path.parent, path.name)
            # It says nothing of this machine.
            self.public_name = self.ollama.name if self.ollama else self._gguf_name or path.resolve().name
        else:
            self._hub, self.public_name = Repository(name, refresh), self.name
            if not name.file and (file := self._hub.note.gguf or self._choose(self._hub, name.tag)):
                self._alias, name = Note(self._hub.note.path, name.revision, gguf=file), name.with_file(file)
                self._hub = Repository(name, refresh)
            self._gguf_name = name.file or name.tag
        if self._gguf_name.endswith((".safetensors", ".json")) and kind != "model":
            raise ModelError(f"{self.name} is a file; give the folder that holds {config} and the safetensors")
        self.label, self.is_gguf = name.label, bool(self._gguf_name)

    def _choose(self, hub: Repository, tag: str) -> str:
        """The GGUF file for the tag or, without one, for a repository that has no safetensors."""
        if not tag and self._config != CONFIG and hub.find(self._config):
            return ""
        if not tag and hub.find(CONFIG) and any(hub.locate(file) is not None for file in (WHOLE, INDEX)):
            return ""
        files = hub.listing(tag)
        models = gguf_models(files) or gguf_drafters(files)
        if tag and not models and hub.trouble:
            raise hub.out_of_reach(f"the file for {tag}")
        return choose_gguf(models, tag, f"the hub repository {hub.name}") if models or tag else ""

    @property
    def trouble(self) -> str:
        """Why the hub could not be asked."""
        return self._hub.trouble if self._hub else ""

    @cached_property
    def gguf(self) -> "GgufFile | None":
        """The model, if it is a GGUF file."""
        if not self._gguf_name:
            return None
        from forerun.checkpoint.gguf_file import GgufFile  # slow to import

        return GgufFile(self._gguf_name, self.open)

    @cached_property
    def companion(self) -> str:
        """The name of the drafter that comes with the model, for `beside`. Empty if there is none."""
        if self.ollama:
            return self.ollama.draft.name if self.ollama.draft else ""
        if self._hub:
            return self._hub.note.drafter or choose_companion(self._hub.known_files(), self._gguf_name, local=False)
        assert self._folder
        with suppress(OSError):
            configs = [name for kind in DRAFTER_KINDS if self.find(name := f"{kind}/{CONFIG}")]
            return choose_companion([*os.listdir(self._folder), *configs], self._gguf_name, local=True)
        return ""

    def beside(self, name: str) -> "ModelFiles":
        """A GGUF file, or a folder with a slash at its end. What is downloaded of it is noted as the model's."""
        files = copy(self)
        vars(files).pop("gguf", None)
        files.name = files.public_name = f"of {self.ollama.name}" if self.ollama else name.rstrip("/")
        files.label, files.is_gguf = label_beside(self.label, name), not name.endswith("/")
        files._gguf_name, files._within = (name, "") if files.is_gguf else ("", name)
        return files

    def find(self, name: str) -> Path | None:
        name = self._within + name
        if self._hub:
            return self._hub.find(name)
        return self._folder / name if self._folder and (self._folder / name).is_file() else None

    def has(self, name: str) -> bool:
        return (self._hub.locate(self._within + name) if self._hub else self.find(name)) is not None

    def open(self, name: str) -> SourceFile:
        """A file of weights. On the hub, it is not downloaded yet."""
        if file := self._hub.open(self._within + name) if self._hub else SourceFile(self.require(name)):
            return file
        raise self.missing(name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.missing(name)

    def missing(self, name: str) -> ModelError:
        hub = self._hub
        # A single word is more likely one of Ollama's names.
        others = f"; {what_ollama_has()}" if hub and self._kind == "model" and "/" not in self.name else ""
        if hub and hub.trouble:
            return ModelError(f"{hub.out_of_reach(name)}{others}")
        if self._gguf_name:
            return ModelError(
                f"{f'the hub repository {hub.name}' if hub else self._folder} has no {name}{self._beside()}"
            )
        if name != self._config or not hub:
            return ModelError(f"{self.name} has no {name}")
        return ModelError(
            f"unknown {self._kind} {self.name}: it is not a folder, and the hub has no {name} for it{others}"
        )

    def _beside(self) -> str:
        models = gguf_models(self._hub.listing("") if self._hub else ())
        return f"; it has {listed(models)}" if models else ""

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
        if self._hub and self._kind == "model":  # a later start does not ask the hub
            self._hub.note.drafter = self.companion
        for note in filter(None, (self._hub.note if self._hub else None, self._alias)):
            note.write()
