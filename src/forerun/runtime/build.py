"""The one place where an engine is put together."""

import warnings
from bisect import bisect_right
from collections.abc import Callable
from typing import Any

from forerun.backends.native.cpu import memory_bytes
from forerun.config import HEAD_ARCHITECTURES, EngineConfig
from forerun.core.budget import AdaptiveBudget, FixedBudget
from forerun.core.costs import PassCosts
from forerun.core.engine import Engine
from forerun.core.prefixes import PAGE_TOKENS, other_pages
from forerun.core.protocols import Backend, Drafter, Heads, Mtp
from forerun.core.scheduler import Limits
from forerun.drafters.auto import AutoDrafter
from forerun.drafters.draft_model import DraftModel
from forerun.drafters.heads import HeadsDrafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.mtp import MtpDrafter
from forerun.drafters.network import NetworkDrafter
from forerun.drafters.recycling import TEMPLATE, RecyclingDrafter
from forerun.drafters.table_store import TableName, TableStore, load_starter
from forerun.errors import InputError, check_integer
from forerun.heads.files import TrainedHeads
from forerun.runtime.cost_store import CostStore
from forerun.runtime.draft_checkpoint import DraftCheckpoint
from forerun.runtime.runner import Runner
from forerun.runtime.tenants import Loaded, TenantDrafters
from forerun.runtime.threaded import ThreadedRunner


def default_cache_gb() -> float:
    return min(4.0, memory_bytes() / 4e9)


class Builder:
    """It checks its config when it is made, which can be before a model is downloaded."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, name = config, config.drafter
        self.heads = heads = None if config.heads is None else TrainedHeads(config.heads)
        if config.tree_nodes and name == "recycling":
            check_integer("tree_nodes", config.tree_nodes, 1, len(TEMPLATE))
        if name == "none" and (config.tree_nodes or 1) > 1:
            warnings.warn("tree_nodes has no effect with the drafter 'none'", stacklevel=3)
        if heads is None and name in HEAD_ARCHITECTURES:
            raise InputError(f"the drafter {name!r} needs heads (--heads); `forerun train --arch {name}` makes them")
        if heads and name not in ("auto", kind := heads.design.architecture):
            raise InputError(f"the heads {heads.name} are for the drafters {kind!r} and 'auto', not {name!r}")
        if config.draft_model is not None and (heads or name != "auto"):
            raise InputError("a draft model goes with the drafter 'auto' only, and not with heads")
        self._draft_model = None if config.draft_model is None else DraftCheckpoint(config.draft_model)

    def build(
        self,
        backend: Backend[Any],
        table: TableName,
        *,
        threaded: bool = False,
        prefix_gb: float = 0,
        new_drafter: Callable[[bool], Drafter] | None = None,
    ) -> Runner:
        """A `threaded` runner steps by itself, for any number of callers. Any other is stepped by its one caller.

        `prefix_gb` of the cache may hold prefixes. `new_drafter` replaces the config's drafter with one that is there
        to learn, and so is never skipped. It is told whether there is room for a table.
        """
        config = self.config
        if new_drafter and not backend.verifies:
            raise InputError("nothing can be learned for drafting: this model's cache cannot drop a rejected token")
        cache_tokens = int(1e9 * (config.cache_gb or default_cache_gb())) // backend.token_bytes
        held = bisect_right(
            range(1, cache_tokens + 1),
            cache_tokens,
            key=lambda length: length + PAGE_TOKENS * other_pages(backend, length),
        )
        if config.cache_gb and held < 2 * PAGE_TOKENS:
            raise InputError(f"--cache-gb holds only {held} tokens of this model; it needs {2 * PAGE_TOKENS}")
        # The default bounds a batch, and leaves a request that runs alone the model's whole context.
        max_context = min(backend.max_context, held - PAGE_TOKENS) if config.cache_gb else backend.max_context
        heads = backend.load_heads(self.heads) if self.heads else None
        draft = self._draft_model.load(backend, table.tokenizer, config.progress) if self._draft_model else None
        wants_mtp = config.mtp and config.drafter == "auto" and not (heads or draft or new_drafter)
        mtp = backend.load_mtp(config.progress) if wants_mtp else None

        def load(tenant: str | None, with_table: bool) -> Loaded:
            drafter = new_drafter(with_table) if new_drafter else self._drafter(backend, heads, draft, mtp, with_table)
            if not isinstance(drafter, AutoDrafter) or (heads and config.drafter != "auto"):
                return Loaded(drafter, None)
            if not (drafter.has_table and table.model_label):
                load_starter(drafter.core, table.tokenizer if drafter.has_table else "")
                return Loaded(drafter, None)
            store = TableStore(drafter.core, table, tenant)
            return Loaded(drafter, store if config.learn else None)

        if not backend.verifies and (config.drafter not in ("auto", "none") or config.draft_model or config.tree_nodes):
            warnings.warn("nothing is drafted: this model's cache cannot drop a rejected token", stacklevel=3)
        drafts = backend.verifies and (new_drafter or config.drafter != "none")
        drafters = TenantDrafters(load, chains=not backend.branches) if drafts else None
        fixed = FixedBudget(config.tree_nodes) if drafters and config.tree_nodes else None
        guess = PassCosts(weights_read=backend.weights_read)
        cost_store = CostStore(table.model_label, backend.summary, guess) if table.model_label and not fixed else None
        costs = cost_store.costs if cost_store else guess
        budget = fixed or AdaptiveBudget(costs, may_skip=not new_drafter, padded=backend.pads_trees)
        limits = Limits(
            max_batch=config.max_batch,
            cache_tokens=cache_tokens,
            prefix_tokens=1e9 * prefix_gb / backend.token_bytes,
            paces_prompts=threaded,
        )
        return (ThreadedRunner if threaded else Runner)(
            Engine(backend, drafters, budget, limits), drafters, max_context, cost_store if config.learn else None
        )

    def _drafter(
        self,
        backend: Backend[Any],
        heads: Heads[Any] | None,
        draft: Backend[Any] | None,
        mtp: Mtp[Any] | None,
        with_table: bool,
    ) -> Drafter:
        name, vocab_size = self.config.drafter, backend.vocab_size
        if draft:
            return NetworkDrafter(vocab_size, DraftModel(draft, vocab_size), table=with_table)
        if mtp:
            return MtpDrafter(mtp, table=with_table)
        if heads:
            return HeadsDrafter(vocab_size, heads, alone=name != "auto", table=with_table)
        if name == "auto":
            return AutoDrafter(vocab_size, table=with_table)
        return RecyclingDrafter(vocab_size) if name == "recycling" else LookupDrafter()
