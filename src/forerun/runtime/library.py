"""The models on this machine, and removing what Forerun has stored for one."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from forerun import storage
from forerun.backends.native.weights import stored_weights
from forerun.checkpoint.files import known_as
from forerun.checkpoint.findings import stored_findings
from forerun.checkpoint.names import HubName, LocalName, gguf_models, label_of_path
from forerun.checkpoint.notes import Note, all_notes, files_of_others
from forerun.checkpoint.ollama import ollama_models
from forerun.drafting.tables.store import stored_tables
from forerun.errors import ModelError
from forerun.heads.files import WEIGHTS as HEADS_WEIGHTS
from forerun.models.checkpoint import Checkpoint
from forerun.ownership import COSTS, DOWNLOADS, FINDINGS, NOTE, TABLE, TOKENIZER, WEIGHTS, Kind, own_versions
from forerun.runtime.cost_store import stored_costs
from forerun.runtime.disk_cache.folder import PrefixFolder, clear_folder, stored_folders
from forerun.runtime.networks import drafter_of
from forerun.text.kept import stored_tokenizers


class Entry(NamedTuple):
    name: str
    owner: str  # of the model's own files
    size: int  # their bytes
    stored: int  # the bytes that Forerun keeps beside them
    path: Path  # its folder, or its GGUF file


def label_of(model: str) -> str:
    """What is stored for a model outlives its files."""
    try:
        return known_as(model).label
    except ModelError:
        return label_of_path(model)


def _stored(label: str) -> dict[Path, Kind]:
    finders = {WEIGHTS: stored_weights, TABLE: stored_tables, COSTS: stored_costs, FINDINGS: stored_findings}
    finders[TOKENIZER] = stored_tokenizers
    return {path: kind for kind, find in finders.items() for path in find(label)}


def _bytes_of(files: dict[Path, Kind]) -> int:
    return sum(storage.size(path, kind) for path, kind in files.items())


def _stored_bytes(label: str) -> int:
    return _bytes_of(_stored(label)) + sum(PrefixFolder(path).bytes() for path in stored_folders(label))


def _in_snapshot(file: Path) -> tuple[str, Path]:
    """The repository of a file in the hub's cache, and the folder of its revision."""
    snapshot = next(folder for folder in file.parents if folder.parent.name == "snapshots")
    return snapshot.parents[1].name.removeprefix("models--").replace("--", "/"), snapshot


def _hub_entries() -> Iterator[Entry]:
    for note in all_notes():
        noted = {Path(path) for path in note.files.values() if path}
        files = list(filter(os.path.isfile, noted or note.downloads))
        weights = [
            file for file in files if file.suffix.lower() in (".gguf", ".safetensors") and file.name != HEADS_WEIGHTS
        ]
        weights.sort(key=lambda file: bool(note.drafter) and f"/{note.drafter}" in file.as_posix())  # the model's first
        if not weights:
            continue
        repository, snapshot = _in_snapshot(weights[0])
        spellings = [HubName(repository, file.relative_to(snapshot).as_posix()) for file in weights]
        name = next((one for one in spellings if one.label == note.path.stem), HubName(repository))
        owner = "Forerun" if weights[0] in _own_downloads(note) else "another program"
        size = sum(file.stat().st_size for file in files)
        yield Entry(str(name), owner, size, _stored_bytes(name.label), snapshot / name.file)


def models_here() -> list[Entry]:
    """Those from the hub that Forerun has loaded, and Ollama's."""
    entries = list(_hub_entries())
    for model in ollama_models():
        with suppress(ModelError):
            stored = _stored_bytes(LocalName(model.weights).label)
            entries.append(Entry(model.name, "Ollama", model.weights.stat().st_size, stored, model.weights))
    return sorted(entries, key=lambda entry: entry.name.lower())


def drafter_for(entry: Entry) -> str:
    """Its files are read where they lie, so that the hub is not asked."""
    with suppress(ModelError, OSError):  # heads, or a model that only PyTorch runs
        return drafter_of(Checkpoint(entry.name if entry.owner == "Ollama" else entry.path), entry.name)
    return ""


def _own_downloads(note: Note) -> set[Path]:
    """A GGUF file stands alone. Beside safetensors, a file that Forerun did not fetch shows that others use them."""

    @cache
    def is_shared(snapshot: Path) -> bool:
        refs = {ref.read_bytes().strip() for ref in (snapshot.parents[1] / "refs").rglob("*") if ref.is_file()}
        # A program that has an earlier revision is led here, if a ref has been moved.
        others = files_of_others(snapshot.parent if snapshot.name.encode() in refs else snapshot)
        return any(not gguf_models([path.name]) for path in others)

    return {file for file in note.downloads if file.suffix.lower() == ".gguf" or not is_shared(_in_snapshot(file)[1])}


def remove_model(model: str) -> tuple[int, str]:
    """The bytes that were freed, and what was left because it is not Forerun's."""
    label, own, left = label_of(model), set[Path](), ""
    paths, name = _stored(label), None
    with suppress(ModelError):
        name = known_as(model)
    if isinstance(name, LocalName):
        left = (
            f"Ollama's own files stay; `ollama rm {name.ollama.name}` removes them"
            if name.ollama
            else f"{name.path} stays"
        )
    elif name:
        note, notes = Note.read(label), all_notes()
        in_use = {Path(path) for other in notes if other.path != note.path for path in other.files.values() if path}
        notes = [note, *(other for other in notes if other.gguf == name.file != "" and _may_alias(other, name))]
        own = set[Path]().union(*map(_own_downloads, notes)) - in_use
        if any(path and os.path.exists(path) and Path(path) not in own for path in note.files.values()):
            left = f"its download stays, as it is not Forerun's alone; `hf cache rm model/{name.repository}` removes it"
        noted = {one.path: NOTE for one in notes} | {one.downloads_path: DOWNLOADS for one in notes}
        paths |= {path: kind for path, kind in noted.items() if own_versions(path, kind)}
    if not (paths or left or stored_folders(label)):
        known = ", ".join(entry.name for entry in models_here()) or "no models"
        raise ModelError(f"nothing is stored for {model}; this machine has {known}")
    freed = _remove_downloads(own) + _bytes_of(paths)
    for path, kind in paths.items():
        storage.remove(path, kind)
    for path in stored_folders(label):
        freed += PrefixFolder(path).bytes()
        clear_folder(path)
    return freed, left


def _may_alias(note: Note, name: HubName) -> bool:
    return note.path.name.startswith(name.repository.rpartition("/")[2][:64])


def _remove_downloads(files: set[Path]) -> int:
    """The hub's library knows which blobs other files still share."""
    import huggingface_hub as hub  # slow to import

    freed = 0
    for folder in {_in_snapshot(file)[1].parents[2] for file in files}:
        scan = hub.scan_cache_dir(folder)
        wanted = {file.parent.resolve() / file.name for file in files}
        cached = (file for repository in scan.repos for revision in repository.revisions for file in revision.files)
        deletion = scan.delete_files(*(file for file in cached if file.file_path in wanted))
        deletion.execute()
        freed += deletion.expected_freed_size
    return freed
