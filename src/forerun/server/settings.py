"""What one server, or one replica of a cluster, is started with."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass

from forerun.config import DEFAULT_MODEL
from forerun.core.engine import MAX_BATCH
from forerun.errors import InputError, check_integer, check_number

KEYS_VARIABLE = "FORERUN_API_KEYS"
DRAIN_SECONDS = 25  # supervisors commonly kill after 30


def _usual_cache_gb() -> float:
    return min(4.0, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 4e9)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str = DEFAULT_MODEL
    backend: str = "auto"
    device: str | None = None
    quant: str | None = None
    threads: int | None = None
    drafter: str = "auto"
    heads: str | None = None
    tree_nodes: int | None = None
    learn: bool = True
    max_batch: int = MAX_BATCH
    max_queue: int = 256
    cache_gb: float | None = None

    def __post_init__(self) -> None:
        check_integer("max_batch", self.max_batch, 1, 256)
        check_integer("max_queue", self.max_queue, 0, 100_000)
        if self.cache_gb is not None:
            check_number("cache_gb", self.cache_gb, 0, 100_000, above_low=True)

    @property
    def cache_bytes(self) -> int:
        return int(1e9 * (self.cache_gb or _usual_cache_gb()))


def owner_of(key: str) -> str:
    """What stands for an API key everywhere past the door."""
    return hashlib.sha256(b"forerun key " + key.encode(errors="replace")).hexdigest()


def owners_of(keys: Iterable[str]) -> frozenset[str]:
    """For these keys, and those in the environment. An empty one is refused: it would leave the server open."""
    listed = os.environ.get(KEYS_VARIABLE)
    every = [key.strip() for key in (*keys, *(() if listed is None else listed.split(",")))]
    if not all(key and key.isascii() and key.isprintable() for key in every):
        raise InputError(f"an API key, given or in {KEYS_VARIABLE}, is empty or is not printable ASCII")
    return frozenset(map(owner_of, every))
