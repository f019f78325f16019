"""The Python API's entry point."""

import weakref
from pathlib import Path
from typing import Self

from forerun.config import DEFAULT_MODEL, LoadConfig
from forerun.core.prefixes import PrefixCache
from forerun.drafters.catalog import check_drafter, new_engine, table_of
from forerun.drafters.table_store import TableStore
from forerun.generation import TextGenerator
from forerun.heads.files import TrainedHeads
from forerun.runtime.model import Model
from forerun.turns import Turns

_KEPT_BYTES = 250_000_000  # of earlier requests' caches; the latest is kept whatever its size


def _save(store: TableStore, turns: Turns) -> None:
    with turns.turn():
        store.save()


class LLM(TextGenerator):
    """A model from the Hugging Face hub or a folder. docs/usage.md describes the arguments."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        quant: str | None = None,
        drafter: str = "auto",
        tree_nodes: int | None = None,
        threads: int | None = None,
        *,
        heads: str | Path | None = None,
        backend: str = "auto",
        device: str | None = None,
        learn: bool = True,
        progress: bool = True,
    ) -> None:
        trained = None if heads is None else TrainedHeads(heads)
        check_drafter(drafter, tree_nodes, trained)
        loaded = Model(
            LoadConfig(model=model, quant=quant, threads=threads, progress=progress, backend=backend, device=device)
        )
        loaded_heads = loaded.backend.load_heads(trained) if trained else None
        super().__init__(loaded, new_engine(loaded.backend, drafter, tree_nodes, loaded_heads))
        self._engine.scheduler.prefixes = PrefixCache(max(1, _KEPT_BYTES // loaded.backend.token_bytes))
        self.backend = loaded.backend.name  # "native" or "torch"
        self._store = None
        if table := table_of(self._engine.drafter):
            store = TableStore(table, loaded.label, loaded.tokenizer.digest)
            if learn:
                self._store = store
                weakref.finalize(self, _save, store, self._turns)  # when this is collected, or the program ends

    def close(self) -> None:
        """Stores now what the drafter has learned."""
        if self._store:
            _save(self._store, self._turns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _after_answers(self) -> None:
        if self._store:
            self._store.save_if_due()
