"""A model's files, in a folder or on the Hugging Face hub."""

import hashlib
import json
import os
import re
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun import storage
from forerun.errors import ModelError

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
    """Finds files by name, as a mirror of the hub may not list a repository.

    What the hub answered is noted, absences too, so that later starts need no network.
    """

    def __init__(self, model: str | Path, kind: str = "model", config: str = "config.json") -> None:
        self.name, self._kind, self._config = str(model), kind, config
        path = Path(os.path.expanduser(model))
        self._folder = path if self.name and os.path.isdir(path) else None
        self._repository, self._gguf_name = self.name, ""
        self.label = label_of(model)
        self.public_name = path.resolve().name if self._folder else self.name  # says nothing of this machine
        self._trouble = ""  # why the hub cannot be asked
        self._answered = False
        if os.path.isfile(path):
            if kind != "model":
                raise ModelError(f"{self.name} is a file; give the folder that holds {config} and the safetensors")
            self._folder, self._gguf_name, self.public_name = path.parent, path.name, path.name
        if self._folder:
            return
        if isinstance(model, str) and (match := _FILE_ON_HUB.fullmatch(model)):
            self._repository, self._gguf_name = match.groups()
        elif self.name.lower().endswith(".gguf"):
            raise ModelError(f"there is no file {self.name}; one on the hub is named as owner/name/file.gguf")
        elif isinstance(model, Path) or not _REPOSITORY.fullmatch(self.name):
            raise ModelError(f"{self.name!r} is neither a folder nor a name on the hub, of the form owner/name")
        self._notes_path = storage.home() / "models" / f"{self.label}.json"
        try:
            self._notes: dict[str, str | None] = dict(json.loads(self._notes_path.read_bytes())["files"])
        except (OSError, ValueError, KeyError, TypeError):
            self._notes = {}

    @cached_property
    def gguf(self) -> "GgufFile | None":
        """The model, if it is a GGUF file."""
        if not self._gguf_name:
            return None
        from forerun.checkpoint.gguf_file import GgufFile  # slow to import

        return GgufFile(self._gguf_name, self.require)

    def find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        noted = self._notes.get(name)
        if name in self._notes and (noted is None or os.path.isfile(noted)):
            return Path(noted) if noted else None
        return self._download(name)

    def require(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise self.missing(name)

    def missing(self, name: str) -> ModelError:
        if self._trouble:
            return ModelError(f"cannot download {name} of {self._repository}: {self._trouble}")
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
        if self._folder:
            return
        content = json.dumps({"version": 1, "files": self._notes}).encode()
        with suppress(OSError):
            if self._notes_path.read_bytes() == content:
                return
        try:
            with storage.if_writable(), storage.locked(self._notes_path), storage.replacing(self._notes_path) as file:
                file.write(content)
        except OSError as error:
            warnings.warn(f"the next start will ask the hub again: {error}", stacklevel=2)

    def _download(self, name: str) -> Path | None:
        import huggingface_hub as hub  # slow to import
        from huggingface_hub import constants, errors

        if not self._trouble:
            try:
                # Fails at once without a network, where the download would retry for half a minute.
                hub.get_hf_file_metadata(hub.hf_hub_url(self._repository, name))
            except errors.HFValidationError as error:
                raise ModelError(f"{self.name!r} is not a valid model name: {error}") from None
            except errors.HfHubHTTPError as error:
                status = error.response.status_code
                if status == 404:
                    self._notes[name] = None
                    return None
                advice = "; the model is unknown, or restricted and needs HF_TOKEN" if status in (401, 403) else ""
                self._trouble = f"the hub answered {status}{advice}"
            except Exception as error:  # the HTTP client's own errors, which differ between the hub's releases
                self._trouble = f"no network, or the hub is out of reach ({error})"
        if self._trouble:  # a model that another program has downloaded still runs
            cached = hub.try_to_load_from_cache(self._repository, name)
            if cached is None and self._answered:  # the hub has only just failed, so the file may well exist
                raise self.missing(name)
            return Path(cached) if isinstance(cached, str) else None
        self._answered = True
        try:
            path = self._notes[name] = str(hub.hf_hub_download(self._repository, name))
        except Exception as error:
            place = f"{constants.HF_HUB_CACHE} (see HF_HOME)"
            raise ModelError(f"the download of {name} of {self._repository} to {place} failed: {error}") from None
        return Path(path)
