"""What has been typed in `forerun chat`, and `forerun history`."""

import argparse
from pathlib import Path

from forerun import storage
from forerun.ownership import HISTORY, own_versions


def history_path() -> Path:
    return storage.home() / "history"


def history(options: argparse.Namespace) -> None:
    path = history_path()
    if not own_versions(path, HISTORY):
        print(f"No history of forerun chat is stored in {storage.home()}")
    elif options.action == "clear":
        storage.discard(path, HISTORY)
        print(f"Removed {path}")
    else:
        print(f"{path}\n  {storage.size(path, HISTORY) / 1e3:,.1f} kB")
