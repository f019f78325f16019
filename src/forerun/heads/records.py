"""Recorded features: what the model computed while it was in use. docs/heads.md describes the format."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from forerun import storage
from forerun.errors import InputError
from forerun.heads.installed import store_name
from forerun.ownership import RECORD

VERSION = 1
RANKS = 8  # of the model's likeliest tokens, at each position


@dataclass(frozen=True)
class Nodes:
    """Positions that the model has computed, as a forest. Every array has a row for each."""

    tokens: NDArray[np.int32]
    parents: NDArray[np.int32]  # the row of the position before, or -1
    accepted: NDArray[np.bool_]  # whether it is part of an answer, and not a rejected draft token
    texts: NDArray[np.uint32]  # a checksum of its prompt
    states: NDArray[np.float16]  # the input of the tapped layer, and then the last layer's output, each at unit RMS
    top_tokens: NDArray[np.int32]
    top_probabilities: NDArray[np.float16]

    def where(self, kept: NDArray[np.bool_]) -> Self:
        places = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1).astype(np.int32)
        columns: dict[str, Any] = vars(self) | {"parents": places[self.parents]}
        return type(self)(**{name: rows[kept] for name, rows in columns.items()})

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        columns: dict[str, Any] = {one.name: [getattr(part, one.name) for part in parts] for one in fields(cls)}
        starts = np.cumsum([0, *(len(part.tokens) for part in parts)]).tolist()
        columns["parents"] = [
            np.where(part.parents < 0, -1, part.parents + at) for part, at in zip(parts, starts, strict=False)
        ]
        return cls(**{name: np.concatenate(rows) for name, rows in columns.items()})


def at_unit_rms(states: NDArray[np.float32], hidden: int) -> NDArray[np.float16]:
    parts = states.reshape(len(states), -1, hidden)
    sizes = np.sqrt(np.einsum("rph,rph->rp", parts, parts) / hidden + 1e-12)
    return np.asarray(parts / sizes[..., None], np.float16).reshape(states.shape)


def records_folder(fingerprint: str, tenant: str | None) -> Path:
    return storage.home() / "records" / store_name(fingerprint, tenant)


def record_files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("*") if re.fullmatch(RECORD.name, path.name))


def remove_records(folder: Path) -> None:
    storage.clear_folder(folder, RECORD)


def add_record(folder: Path, model: str, nodes: Nodes, most_bytes: float) -> None:
    """A file is whole or absent, whenever the process is killed. The oldest make room for it."""
    folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    folder.mkdir(exist_ok=True, mode=0o700)
    content, total = save(vars(nodes), {"version": str(VERSION), "model": model}), 0
    for path in reversed(storage.written(folder, RECORD)):
        with suppress(FileNotFoundError, storage.FileInUseError):  # another process makes room too, or reads it
            if len(content) + (total := total + storage.size(path, RECORD)) > most_bytes:
                storage.discard(path, RECORD)
    if len(content) <= most_bytes:
        with storage.replacing(folder / f"{time.time_ns():020}-{os.getpid()}.safetensors", RECORD) as file:
            file.write(content)


def read_record(path: Path, *names: str) -> tuple[str, dict[str, Any]]:
    """The model's name, and those columns."""
    try:
        with safe_open(path, "numpy") as file:
            about = file.metadata()
            if int(about["version"]) > VERSION:
                raise InputError(f"{path} has format {about['version']}, which needs a newer Forerun")
            return about["model"], {name: file.get_tensor(name) for name in names}
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); delete it") from None
