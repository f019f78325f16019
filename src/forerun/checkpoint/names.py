"""The ways to name a model. Reading a name needs no network."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from forerun.checkpoint.ollama import OllamaModel, find_ollama, ollama_models
from forerun.errors import InputError, ModelError

USUAL_TAGS = ("Q4_K_M", "Q8_0")  # in llama.cpp's order
DRAFTER_KINDS = ("dspark", "dflash2", "dflash", "mtp", "eagle3")  # as files' names start, the best first

_WORD = r"\w[\w.-]{0,95}"
_FILE = rf"(?:{_WORD}/){{0,8}}\w[\w.+-]{{0,200}}\.gguf"
_ON_HUB = re.compile(
    rf"(?P<repository>(?:{_WORD}/)?{_WORD})(?:[/:](?P<file>{_FILE})|:(?P<tag>{_WORD}))?", re.ASCII | re.IGNORECASE
)
_HUB_PREFIX = re.compile(r"hf://|(https?://)?(www\.)?(hf|huggingface)\.co/", re.IGNORECASE)
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree|blob|resolve)/([^/]+)(/.*)?")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(rf"({'|'.join(DRAFTER_KINDS)})-", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)
_MOST_LISTED = 40


@dataclass(frozen=True)
class LocalName:
    path: Path  # a folder, or a GGUF file
    ollama: OllamaModel | None = None

    @property
    def label(self) -> str:
        """What the files that are stored for the model are called."""
        place = self.path.resolve()
        return _label(self.path.name if os.path.isfile(self.path) else place.name, str(place))


@dataclass(frozen=True)
class HubName:
    repository: str
    file: str = ""  # a GGUF file
    tag: str = ""  # that chooses such a file
    revision: str | None = None

    def __str__(self) -> str:
        return self.repository + (f"/{self.file}" if self.file else f":{self.tag.upper()}" if self.tag else "")

    @property
    def label(self) -> str:
        return _label(Path(str(self)).name, str(self))

    def with_file(self, file: str) -> "HubName":
        return replace(self, file=file, tag="")


def _label(name: str, place: str) -> str:
    return (
        re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]
        + f"-{hashlib.sha256(ascii(place).encode()).hexdigest()[:12]}"
    )


def label_beside(label: str, name: str) -> str:
    """Of a drafter or an adapter whose stored files go with those of the model with that label."""
    return f"{label}-{_label('drafter', name)}"


def label_of_path(path: str | Path) -> str:
    """Of a file or a folder that no longer exists, too."""
    return LocalName(Path(os.path.expanduser(path))).label


def has_hub_prefix(name: str) -> bool:
    return bool(_HUB_PREFIX.match(name))


def parse_name(model: str | Path, revision: str | None = None) -> LocalName | HubName:
    """What lies at that path, or else what Ollama has under that name, or else a name on the hub."""
    name, path = str(model), Path(os.path.expanduser(model))
    local = LocalName(path) if name and (os.path.isdir(path) or os.path.isfile(path)) else None
    # On the hub, owner/name means the repository, whatever Ollama has.
    if not local and isinstance(model, str) and (":" in name or "/" not in name) and (found := find_ollama(name)):
        local = None if revision and has_hub_prefix(name) else LocalName(found.weights, found)
    if not local:
        return _on_hub(model, revision)
    if revision is not None:
        raise InputError(f"a revision is for a model on the hub, and {name} lies on this machine")
    return local


def _on_hub(model: str | Path, revision: str | None) -> HubName:
    text = name = str(model)
    if prefix := _HUB_PREFIX.match(name):
        url = urlsplit("/" + name[prefix.end() :].lstrip("/"))
        text = url.path.strip("/")
        if page := _PAGE.fullmatch(text):
            linked = unquote(page[2])
            if revision not in (None, linked) and linked != "main":
                raise InputError(f"{name} names the revision {linked}, and --revision names {revision}")
            text, revision = page[1] + (page[3] or ""), revision if linked == "main" else linked
        text = "/".join([unquote(text), *parse_qs(url.query).get("show_file_info", ())])
    found = _ON_HUB.fullmatch(text) if isinstance(model, str) else None
    has_owner = bool(found and "/" in found["repository"])
    if text.lower().endswith(".gguf") and not (found and found["file"] and has_owner):
        raise ModelError(f"there is no file {name}; one on the hub is named as owner/name/file.gguf")
    if not found:
        raise ModelError(f"{name!r} is neither a folder nor a name on the hub, of the form owner/name")
    if found["tag"] and not has_owner:
        raise ModelError(f"unknown model {name}: {what_ollama_has()}; one on the hub is named as owner/name:Q4_K_M")
    tag = found["tag"] or ""
    return HubName(found["repository"], found["file"] or "", "" if tag.lower() == "latest" else tag, revision)


def what_ollama_has() -> str:
    return f"Ollama has {listed(one.name for one in ollama_models()) or 'no models'} on this machine"


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)


def _gguf_files(files: Iterable[str], local: bool) -> list[str]:
    """Of a split one, its first part. A name from the hub must be safe in any path."""
    pattern = r"[^.].*\.gguf" if local else _FILE
    found = (name for name in files if re.fullmatch(pattern, name, re.ASCII | re.IGNORECASE))
    return sorted(name for name in found if not (_LATER_PART.search(name) or _NO_MODEL.search(Path(name).name)))


def gguf_models(files: Iterable[str], *, local: bool = False) -> list[str]:
    return [name for name in _gguf_files(files, local) if not _DRAFTER.match(Path(name).name)]


def gguf_drafters(files: Iterable[str], *, local: bool = False) -> list[str]:
    return [name for name in _gguf_files(files, local) if _DRAFTER.match(Path(name).name)]


def choose_gguf(models: list[str], tag: str, place: str) -> str:
    """A tag is a whole word of the name, so F16 is not BF16. The plainest name counts: Q4_K_M before UD-Q4_K_M."""
    for wanted in [tag] if tag else USUAL_TAGS:
        word = re.compile(rf"(^|[-._/]){re.escape(wanted)}[-./]", re.IGNORECASE)
        found = [name for name in models if word.search(name)]
        plainest = [name for name in found if _others(name) == min(map(_others, found), key=len)]
        if len(plainest) == 1 and all(set(_others(plainest[0])) <= set(_others(name)) for name in found):
            return plainest[0]
        if found:
            raise ModelError(f"{place} has several files for {wanted}; name one of them: {listed(found)}")
    if len(models) == 1 and not tag:
        return models[0]
    raise ModelError(f"{place} has no file for {tag or USUAL_TAGS[0]}; it has {listed(models) or 'no GGUF files'}")


def _others(name: str) -> list[str]:
    return re.split("[-.]", re.sub(r"-\d{5}-of-\d{5}", "", Path(name).name.lower()))
