"""Shrinks a stored table to the starter that ships: pack_starter.py TABLE.npz

docs/architecture.md gives the `forerun warm` commands that make the table.
"""

import io
import sys
from pathlib import Path

import numpy as np

from forerun.drafting.tables.file import SLOT, TableFile
from forerun.drafting.tables.starter import SMOLLM2_TABLE

MAX_BYTES = 4_000_000
CERTAIN = 4095


def coarsened(slots):
    """Rarely seen contexts keep only their likely tokens, and all probabilities lose their low bits."""
    slots = slots.copy()
    levels = slots["entries"] & CERTAIN
    faintest = np.where(slots["count"] > 3, 0.012, np.where(slots["count"] > 1, 0.04, 0.08)) * CERTAIN
    rounded = np.where(levels < 256, levels & ~np.uint32(31) | 16, levels & ~np.uint32(255) | 128)
    slots["entries"] = np.where(levels >= faintest[:, None], slots["entries"] - levels + rounded, 0)
    return slots[slots["entries"][:, 0] != 0]


def packed(table, slots):
    file = io.BytesIO()
    rows = slots[np.argsort(slots["key"])].view(np.uint8).reshape(-1, SLOT.itemsize)
    TableFile(rows, table.weights, table.tokens_seen).write(file, compress=True)
    return file.getvalue()


def main(path):
    table = TableFile.read(Path(path))
    slots = coarsened(table.slots.view(SLOT)[:, 0])
    # The first to go are long contexts that were seen once, and left the model unsure.
    slots = slots[np.argsort(slots["order"] - 2.0 * slots["count"] - 2 * (slots["entries"][:, 0] & CERTAIN) / CERTAIN)]
    while len(data := packed(table, slots)) > MAX_BYTES:
        slots = slots[: int(len(slots) * 0.99 * MAX_BYTES / len(data))]
    SMOLLM2_TABLE.write_bytes(data)
    print(f"{len(slots):,} of {len(table.slots):,} contexts in {len(data):,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
