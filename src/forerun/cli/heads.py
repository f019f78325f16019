"""`forerun heads` and `forerun records`."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from forerun import storage
from forerun.cli.terminal import visible
from forerun.errors import ForerunError
from forerun.heads import installed
from forerun.heads.files import TrainedHeads
from forerun.heads.records import read_record, record_files, remove_records
from forerun.models.checkpoint import Checkpoint


def heads(options: argparse.Namespace) -> None:
    for folder in _stored("heads", _pattern(options), options.action, installed.remove_heads):
        try:
            found = TrainedHeads(folder)
            about = (
                f"{found.architecture} heads for {found.model_name}"
                + ", which have learned from records" * found.private
            )
        except ForerunError as error:
            about = str(error) if any(folder.glob("heads.*")) else "none are installed"
        print(visible(f"{folder}\n  {_size(folder)}; {about}"))
    for folder in installed.SHIPPED.glob(f"*-{_pattern(options)}") if options.action != "clear" else ():
        found = TrainedHeads(folder)
        print(f"{found.architecture} heads for {found.model_name} come with Forerun, for when none are installed")


def records(options: argparse.Namespace) -> None:
    for folder in _stored("records", _pattern(options), options.action, remove_records):
        model, tokens = "", 0
        for path in record_files(folder):
            with suppress(FileNotFoundError):
                model, columns = read_record(path, "accepted")
                tokens += int(columns["accepted"].sum())
        print(visible(f"{folder}\n  {_size(folder)}; {tokens:,} tokens of {model or 'no model'}"))
    if options.action == "clear" and _folders("heads", _pattern(options)):
        print("Heads that have learned from them stay; `forerun heads clear` removes those.")


def _pattern(options: argparse.Namespace) -> str:
    """Every quantisation of a model has the same fingerprint."""
    return "*" if options.model is None else f"{Checkpoint(options.model).fingerprint}*"


def _folders(kind: str, pattern: str) -> list[Path]:
    found = (storage.home() / kind).glob(pattern)
    return sorted(path for path in found if path.is_dir() and re.fullmatch(installed.STORE_NAME, path.name))


def _stored(kind: str, pattern: str, action: str, remove: Callable[[Path], None]) -> list[Path]:
    """The folders that are still to be described after the action."""
    folders = _folders(kind, pattern)
    if not folders:
        print(f"No {kind} are stored in {storage.home() / kind}" + " for this model" * (pattern != "*"))
    if action != "clear":
        return folders
    for folder in folders:
        remove(folder)
        print(f"Left in {folder} what Forerun cannot tell it wrote" if folder.exists() else f"Removed {folder}")
    return []


def _size(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.rglob('*') if path.is_file()) / 1e6:,.1f} MB"
