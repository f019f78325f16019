"""The format of a stored table: a NumPy .npz archive, without pickle. docs/architecture.md describes it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun.core.sampling import Floats
from forerun.errors import ForerunError

VERSION = 1
SLOT = np.dtype([("key", "<u4"), ("count", "<u2"), ("order", "<u2"), ("entries", "<u4", 6)])

_MAX_BYTES = 64_000_000  # unpacked; twice what a table can hold
_SLOTS_AT_ONCE = 16_384  # the engine's thread may use the table between two such slices, and waits for no more


class DamagedTableError(ForerunError):
    pass


class NewerTableError(ForerunError):
    pass


def _slices(slots: NDArray[np.uint8]) -> list[NDArray[np.uint8]]:
    return np.split(slots, range(_SLOTS_AT_ONCE, len(slots), _SLOTS_AT_ONCE))


@dataclass
class TableFile:
    slots: NDArray[np.uint8]  # [slot, 32], laid out as SLOT
    weights: Floats  # the calibrator's
    tokens_seen: int  # how many tokens the calibrator has learned from
    warmed: set[int] = field(default_factory=set)  # digests of the prompts that `warm` has finished

    @classmethod
    def of(cls, core: _native.Drafter, warmed: Collection[int] = ()) -> "TableFile":
        parts = (np.frombuffer(part.tobytes(), SLOT) for part in _slices(core.slots))
        used = np.concatenate([part[part["key"] != 0] for part in parts]).view(np.uint8).reshape(-1, SLOT.itemsize)
        return cls(used, core.weights.copy(), core.tokens_seen, set(warmed))

    def add_to(self, core: _native.Drafter) -> None:
        """Its slots, and its calibrator if that has learned more."""
        for part in _slices(self.slots):
            core.adopt(part)
        if self.tokens_seen > core.tokens_seen:
            core.weights[:], core.tokens_seen = self.weights, self.tokens_seen

    def write(self, file: BinaryIO, *, compress: bool = False) -> None:
        (np.savez_compressed if compress else np.savez)(
            file,
            version=VERSION,
            slots=np.asfortranarray(self.slots) if compress else self.slots,  # columns of like bytes pack better
            weights=self.weights,
            lessons=self.tokens_seen,
            warmed=np.array(sorted(self.warmed), np.uint64),
        )

    @classmethod
    def read(cls, path: Path) -> "TableFile":
        """An OSError means that the file could not be read, not that it is damaged."""
        with path.open("rb") as stored:
            file = BytesIO(stored.read(_MAX_BYTES))
        try:
            with ZipFile(file) as listing, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if sum(member.file_size for member in listing.infolist()) > _MAX_BYTES:
                    raise ValueError("it is too large")
                if (version := int(archive["version"])) > VERSION:
                    raise NewerTableError(f"{path} has format {version}, which needs a newer Forerun")
                table = cls(
                    np.ascontiguousarray(archive["slots"]),
                    archive["weights"],
                    int(archive["lessons"]),
                    set(archive["warmed"].astype(np.uint64).tolist()),
                )
            if table.slots.dtype != np.uint8 or table.slots.shape[1:] != (SLOT.itemsize,):
                raise ValueError("its slots have the wrong shape")
            if table.weights.dtype != np.float32 or table.weights.ndim != 1 or not (abs(table.weights) < 1e3).all():
                raise ValueError("its weights are out of range")
            if not 0 <= table.tokens_seen < 2**60:
                raise ValueError("its count of tokens is out of range")
        except NewerTableError:
            raise
        except Exception as error:  # a damaged archive can raise almost anything
            raise DamagedTableError(f"{path} is damaged ({error})") from None
        return table
