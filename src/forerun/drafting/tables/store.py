"""How the `auto` drafter remembers. No failure here ever ends a run."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from forerun import _native, storage
from forerun.drafting.tables.file import DamagedTableError, NewerTableError, TableFile
from forerun.drafting.tables.starter import starter_table
from forerun.ownership import TABLE

_LOCK_SECONDS = 5


class TableName(NamedTuple):
    model_label: str | None  # None for a table that is neither read from the disk nor stored
    digest: str  # of its tokenizer; empty if that is not known
    tokenizer: Tokenizer | None = None


def stored_tables(model_label: str = "*") -> list[Path]:
    return storage.written(storage.home() / "tables", TABLE, f"{model_label}.*")


class TableStore:
    def __init__(self, core: _native.Drafter, name: TableName, tenant: str | None = None) -> None:
        """`tenant` stands for one of a server's API keys."""
        suffix = f".key-{tenant[:16]}" if tenant else ""
        self.path = storage.home() / "tables" / f"{name.model_label}.{name.digest}{suffix}.npz"
        self.warmed: set[int] = set()
        self._core = core
        self._stamp: tuple[int, int] | None = None  # of the file as this process last saw it
        self._writable = True
        try:
            self._merge()
        except OSError as error:
            warnings.warn(f"the draft table was not read: {error}", stacklevel=2)
        if not core.tokens_seen:
            starter_table(name.digest, name.tokenizer).add_to(core)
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
                        TableFile.of(self._core, self.warmed).write(file)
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
            table.add_to(core)
            self.warmed |= table.warmed
        self._stamp = stamp
