"""The models that Ollama has on this machine. Its files are only ever read."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.errors import ModelError

_REGISTRY, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"  # what a name may leave out
_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where Linux's installer puts it
_LAYER = "application/vnd.ollama.image."
_MAX_TEXT_BYTES = 1 << 20


@dataclass(frozen=True)
class OllamaModel:
    manifest: Path  # STORE/manifests/HOST/NAMESPACE/MODEL/TAG

    @property
    def name(self) -> str:
        """As `ollama list` shows it."""
        *path, tag = self.manifest.parts[-4:]
        return "/".join(path).removeprefix(f"{_REGISTRY}/{_NAMESPACE}/").removeprefix(f"{_REGISTRY}/") + f":{tag}"

    @property
    def weights(self) -> Path:
        if "model" not in self._blobs:
            raise ModelError(f"Ollama's {self.name} has no GGUF file on this machine")
        return self._present("model")

    @property
    def adapter(self) -> Path | None:
        if sum(kind == "adapter" for kind, _ in self._layers) > 1:
            raise ModelError(f"Ollama's {self.name} has several adapters, and only one can be applied")
        return self._present("adapter") if "adapter" in self._blobs else None

    def _present(self, kind: str) -> Path:
        if not os.path.isfile(path := self._blobs[kind]):
            raise ModelError(f"Ollama's {self.name} has lost {path}, or it cannot be read; pull it again with Ollama")
        return path

    @property
    def draft(self) -> Path | None:
        return self._blobs.get("draft")

    @property
    def system(self) -> str:
        return self._text("system").strip()

    @property
    def template(self) -> str:
        """In Go's language. Newer models have a `renderer` in its place."""
        return self._text("template")

    @property
    def renderer(self) -> str:
        with suppress(ModelError, ValueError, AttributeError, RecursionError):  # it only refines a guess
            return str(json.loads(self._text("config")).get("renderer", ""))
        return ""

    @property
    def parameters(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._text("params") or "{}"))
        except (ValueError, TypeError, RecursionError):
            raise ModelError(f"the parameters of Ollama's {self.name} are damaged") from None

    @property
    def messages(self) -> list[dict[str, str]]:
        """Those with which its Modelfile opens every conversation."""
        try:
            listed = json.loads(self._text("messages") or "[]")
            return [{"role": str(one["role"]), "content": str(one["content"])} for one in listed]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ModelError(f"the messages of Ollama's {self.name} are damaged") from None

    @cached_property
    def _layers(self) -> list[tuple[str, str]]:
        """The kind and the digest of each."""
        try:
            manifest = json.loads(_start_of(self.manifest))
            layers = [(layer["mediaType"].removeprefix(_LAYER), layer["digest"]) for layer in manifest["layers"] or []]
            layers += [("config", digest)] if (digest := (manifest.get("config") or {}).get("digest")) else []
            if not all(re.fullmatch("sha256[:-][0-9a-fA-F]{64}", digest) for _, digest in layers):
                raise ValueError
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ModelError(f"{self.manifest} is not one of Ollama's manifests, or is damaged") from None
        return layers

    @cached_property
    def _blobs(self) -> dict[str, Path]:
        return {kind: self.manifest.parents[4] / "blobs" / digest.replace(":", "-") for kind, digest in self._layers}

    def _text(self, kind: str) -> str:
        return _start_of(self._blobs[kind]).decode(errors="replace") if kind in self._blobs else ""


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_TEXT_BYTES)
    except OSError as error:
        raise ModelError(f"Ollama's {path} cannot be read: {error.strerror}") from None


def stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip()
    return [Path(os.path.expanduser(place)) for place in ([chosen] if chosen else ["~/.ollama/models", _SERVICE_STORE])]


def ollama_models() -> Iterator[OllamaModel]:
    for folder in filter(os.path.isdir, (store / "manifests" for store in stores())):
        yield from map(OllamaModel, filter(os.path.isfile, sorted(folder.glob("*/*/*/[!.]*"))))


def find_ollama(name: str) -> OllamaModel | None:
    """Ollama's names have no letter case."""
    path, _, tag = name.lower().partition(":")
    parts = path.split("/")
    wanted = [*[_REGISTRY, _NAMESPACE][: max(3 - len(parts), 0)], *parts, tag or _TAG]
    return next((one for one in ollama_models() if [part.lower() for part in one.manifest.parts[-4:]] == wanted), None)
