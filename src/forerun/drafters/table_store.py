"""What the `auto` drafter starts from, and how it remembers. No failure here ever ends a run."""

import warnings
from pathlib import Path
from time import monotonic

import numpy as np

from forerun import _native, storage
from forerun.drafters.table_file import SLOT, DamagedTableError, NewerTableError, TableFile

STARTER = Path(__file__).with_name("starter") / "smollm2.npz"
STARTER_TOKENIZER = "6dae5ca0dff9573b"

_LOCK_SECONDS = 5
_SAVING_SHARE = 0.01  # of the time, at most


def stored_tables(model_label: str = "*") -> list[Path]:
    return storage.written(storage.home() / "tables", f"{model_label}.*.npz")


def snapshot(core: _native.Drafter) -> TableFile:
    slots = core.slots
    return TableFile(slots.compress(slots.view(SLOT)["key"][:, 0] != 0, axis=0), core.weights, core.tokens_seen)


def load_starter(core: _native.Drafter, tokenizer: str) -> None:
    """The shipped calibrator suits any model; the shipped table only its own tokenizer."""
    starter = TableFile.read(STARTER)
    core.weights[:], core.tokens_seen = starter.weights, starter.tokens_seen
    if tokenizer == STARTER_TOKENIZER:
        core.adopt(starter.slots)


class TableStore:
    def __init__(self, core: _native.Drafter, model_label: str, tokenizer: str, owner: str | None = None) -> None:
        """`owner` stands for one of a server's API keys."""
        suffix = f".key-{owner[:16]}" if owner else ""
        self.path = storage.home() / "tables" / f"{model_label}.{tokenizer}{suffix}.npz"
        self.warmed: set[int] = set()
        self._core = core
        self._stamp: tuple[int, int] | None = None  # of the file as this process last saw it
        self._writable = True
        self._next_save = 0.0
        try:
            self._merge()
        except OSError as error:
            warnings.warn(f"the draft table was not read: {error}", stacklevel=2)
        if not core.tokens_seen:
            load_starter(core, tokenizer)
        self._saved = core.tokens_seen, len(self.warmed)

    def save_if_due(self) -> None:
        if monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        """Stores what has been learned, together with what other processes have stored meanwhile."""
        if not self._writable or self._saved == (self._core.tokens_seen, len(self.warmed)):
            return
        start = monotonic()
        try:
            with storage.locked(self.path, _LOCK_SECONDS):
                self._merge()
                if self._writable:
                    table = snapshot(self._core)
                    table.warmed = self.warmed
                    with storage.replacing(self.path, durable=False) as file:
                        table.write(file)
                    self._stamp = self._current_stamp()
                    self._saved = self._core.tokens_seen, len(self.warmed)
        except OSError as error:
            warnings.warn(f"the draft table was not saved: {error}", stacklevel=2)
        self._next_save = start + (monotonic() - start) / _SAVING_SHARE

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns

    def _merge(self) -> None:
        """Takes in the stored table if it has changed, and its calibrator if that has learned more."""
        stamp, core = self._current_stamp(), self._core
        if stamp in (self._stamp, None):
            return
        try:
            table = TableFile.read(self.path)
            if np.shape(table.weights) != np.shape(core.weights):
                raise DamagedTableError(f"{self.path} is damaged (its calibrator has the wrong size)")
        except NewerTableError as error:
            self._writable = False
            warnings.warn(f"{error}; it is left alone, and nothing is stored", stacklevel=2)
        except DamagedTableError as error:
            warnings.warn(f"{error}; a new table takes its place", stacklevel=2)
        else:
            core.adopt(table.slots)
            self.warmed |= table.warmed
            if table.tokens_seen > core.tokens_seen:
                core.weights[:], core.tokens_seen = table.weights, table.tokens_seen
        self._stamp = stamp
