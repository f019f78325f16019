"""What the `auto` drafter starts from, and how it remembers. No failure here ever ends a run."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun import _native, storage
from forerun.drafters.table_file import SLOT, DamagedTableError, NewerTableError, TableFile
from forerun.ownership import TABLE

STARTER = Path(__file__).with_name("starter") / "smollm2.npz"
STARTER_TOKENIZER = "6dae5ca0dff9573b"

_LOCK_SECONDS = 5
_SLOTS_AT_ONCE = 16_384  # the engine's thread may use the table between two such slices, and waits for no more


class TableName(NamedTuple):
    model_label: str | None  # None for a table that is neither read from the disk nor stored
    tokenizer: str  # its digest


def stored_tables(model_label: str = "*") -> list[Path]:
    return storage.written(storage.home() / "tables", TABLE, f"{model_label}.*")


def snapshot(core: _native.Drafter, warmed: Collection[int] = ()) -> TableFile:
    parts = (np.frombuffer(part.tobytes(), SLOT) for part in _slices(core.slots))
    used = np.concatenate([part[part["key"] != 0] for part in parts]).view(np.uint8).reshape(-1, SLOT.itemsize)
    return TableFile(used, core.weights.copy(), core.tokens_seen, set(warmed))


def load_starter(core: _native.Drafter, tokenizer: str) -> None:
    """The shipped calibrator suits any model; the shipped table only its own tokenizer."""
    _adopt(core, TableFile.read(STARTER) if tokenizer == STARTER_TOKENIZER else _starter_calibrator())


@cache
def _starter_calibrator() -> TableFile:
    starter = TableFile.read(STARTER)
    return replace(starter, slots=starter.slots[:0].copy())


def _slices(slots: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    return np.split(slots, range(_SLOTS_AT_ONCE, len(slots), _SLOTS_AT_ONCE))


def _adopt(core: _native.Drafter, table: TableFile) -> None:
    """Takes in the table's slots, and its calibrator if that has learned more."""
    for part in _slices(table.slots):
        core.adopt(part)
    if table.tokens_seen > core.tokens_seen:
        core.weights[:], core.tokens_seen = table.weights, table.tokens_seen


class TableStore:
    def __init__(self, core: _native.Drafter, name: TableName, tenant: str | None = None) -> None:
        """`tenant` stands for one of a server's API keys."""
        suffix = f".key-{tenant[:16]}" if tenant else ""
        self.path = storage.home() / "tables" / f"{name.model_label}.{name.tokenizer}{suffix}.npz"
        self.warmed: set[int] = set()
        self._core = core
        self._stamp: tuple[int, int] | None = None  # of the file as this process last saw it
        self._writable = True
        try:
            self._merge()
        except OSError as error:
            warnings.warn(f"the draft table was not read: {error}", stacklevel=2)
        if not core.tokens_seen:
            load_starter(core, name.tokenizer)
        self._saved = core.tokens_seen, len(self.warmed)

    @property
    def unsaved(self) -> bool:
        return self._writable and self._saved != (self._core.tokens_seen, len(self.warmed))

    def save(self) -> None:
        """Stores what has been learned, together with what other processes have stored meanwhile."""
        if not self.unsaved:
            return
        try:
            with storage.if_writable(), storage.locked(self.path, _LOCK_SECONDS):
                self._merge()
                if self._writable:
                    saving = self._core.tokens_seen, len(self.warmed)
                    with storage.replacing(self.path, TABLE, durable=False) as file:
                        snapshot(self._core, self.warmed).write(file)
                    self._stamp, self._saved = self._current_stamp(), saving
        except OSError as error:
            warnings.warn(f"the draft table was not saved: {error}", stacklevel=2)

    def _current_stamp(self) -> tuple[int, int] | None:
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns

    def _merge(self) -> None:
        """Takes in the stored table if it has changed."""
        stamp, core = self._current_stamp(), self._core
        if self._stamp and not stamp:
            self._writable = False  # or the text that the user has wiped would come back
            warnings.warn(f"{self.path} has been removed, so this process stores its table no more", stacklevel=2)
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
            _adopt(core, table)
            self.warmed |= table.warmed
        self._stamp = stamp
