"""What it takes a reading of all of a model's weights to find out, remembered until their files change."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from forerun import storage
from forerun.checkpoint.tensors import Tensors
from forerun.ownership import FINDINGS

_Finding = TypeVar("_Finding")


def stored_findings(label: str) -> list[Path]:
    """Also its drafter's, whose label starts with the model's."""
    return storage.written(storage.home() / "models", FINDINGS, f"{label}[.-]*")


def remembered(label: str, tensors: Tensors, name: str, find: Callable[[], _Finding]) -> _Finding:
    """The file is a cache: if it is damaged, or cannot be written, the next start only takes longer."""
    path = storage.home() / "models" / f"{label}.findings"
    findings: dict[str, Any] = {"stamp": tensors.stamp}
    with suppress(OSError, ValueError, TypeError, KeyError):
        if (stored := json.loads(path.read_bytes()))["stamp"] == findings["stamp"]:
            findings |= stored
    if name not in findings:
        findings[name] = find()
        with suppress(OSError), storage.locked(path), storage.replacing(path, FINDINGS, durable=False) as file:
            file.write(json.dumps(findings).encode())
    finding: _Finding = findings[name]
    return finding
