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
from forerun.core.protocols import Backend, Drafter, ModelIdentity
from forerun.core.scheduler import Limits
from forerun.drafters.auto import AutoDrafter, Use
from forerun.drafters.draft_model import DraftModel
from forerun.drafters.heads import HeadsDrafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.mtp import MtpDrafter
from forerun.drafters.network import NetworkDrafter
from forerun.drafters.recycling import TEMPLATE, RecyclingDrafter
from forerun.drafters.sprig import SprigDrafter
from forerun.drafters.table_store import TableName, TableStore, load_starter
from forerun.errors import InputError, UnsupportedError, check_integer
from forerun.heads.design import sprig_taps
from forerun.heads.eagle import EagleHeads
from forerun.heads.files import read_heads
from forerun.heads.installed import stamp
from forerun.runtime.cost_store import CostStore
from forerun.runtime.draft_checkpoint import DraftCheckpoint
from forerun.runtime.found_heads import FoundHeads
from forerun.runtime.recorder import FeatureRecorder
from forerun.runtime.runner import Runner
from forerun.runtime.tenants import Loaded, TenantDrafters
from forerun.runtime.threaded import ThreadedRunner


def default_cache_gb() -> float:
    return min(4.0, memory_bytes() / 4e9)


class Builder:
    """It checks its config when it is made, which can be before a model is downloaded."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, name = config, config.drafter
        self.heads = heads = None if config.heads is None or config.heads is False else read_heads(config.heads)
        if config.tree_nodes and name == "recycling":
            check_integer("tree_nodes", config.tree_nodes, 1, len(TEMPLATE))
        if name == "none" and (config.tree_nodes or 1) > 1:
            warnings.warn("tree_nodes has no effect with the drafter 'none'", stacklevel=3)
        if heads is None and (
            name == "eagle3" or (name in HEAD_ARCHITECTURES and (name, config.heads) != ("sprig", None))
        ):
            made = f"; `forerun train --arch {name}` makes them" * (name != "eagle3")
            raise InputError(f"the drafter {name!r} needs heads (--heads){made}")
        if heads and name not in ("auto", heads.architecture):
            raise InputError(
                f"the heads {heads.name} are for the drafters {heads.architecture!r} and 'auto', not {name!r}"
            )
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
        whole_pages: bool = False,
        new_drafter: Callable[[bool], Drafter] | None = None,
    ) -> Runner:
        """A `threaded` runner steps by itself, for any number of callers. Any other is stepped by its one caller.

        `prefix_gb` of the cache may hold prefixes; `whole_pages` is as in PrefixCache. `new_drafter` replaces the
        config's drafter with one that is there to learn, and so is never skipped.
        It is told whether there is room for a table.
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
        load = self._loader(backend, table, new_drafter)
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
            whole_pages=whole_pages,
        )
        recorder = FeatureRecorder(_tappable(backend), 1e9 * config.record_gb) if config.record else None
        engine = Engine(backend, drafters, budget, limits, recorder)
        kind = ThreadedRunner if threaded else Runner
        return kind(engine, drafters, max_context, None if config.learn is False else cost_store, recorder)

    def _loader(
        self, backend: Backend[Any], table: TableName, new_drafter: Callable[[bool], Drafter] | None
    ) -> Callable[[str | None, bool], Loaded]:
        """It takes a tenant, and whether there is room for its table."""
        config, found = self.config, None
        if not new_drafter:
            new_drafter, found = self._drafters(backend, table.tokenizer)

        def load(tenant: str | None, with_table: bool) -> Loaded:
            drafter = new_drafter(with_table)
            follow = found.follower(drafter, tenant) if found and isinstance(drafter, SprigDrafter) else None
            if not isinstance(drafter, AutoDrafter) or config.drafter != "auto":
                return Loaded(drafter, None, follow)
            if not (drafter.has_table and table.model_label):
                load_starter(drafter.core, table.tokenizer if drafter.has_table else "")
                return Loaded(drafter, None, follow)
            store = TableStore(drafter.core, table, tenant)
            return Loaded(drafter, store if config.learn else None, follow)

        return load

    def _drafters(self, backend: Backend[Any], tokenizer: str) -> tuple[Callable[[bool], Drafter], FoundHeads | None]:
        """One network drafts: that which was given, or else the installed heads, or else the model's MTP layer."""
        config, heads, size = self.config, self.heads, backend.vocab_size
        name, uses = config.drafter, Use.ALL if config.drafter == "auto" else Use.NOISE
        if self._draft_model:
            draft = self._draft_model.load(backend, tokenizer, config.progress)
            return lambda table: NetworkDrafter(size, DraftModel(draft, size), table=table), None
        if isinstance(heads, EagleHeads):
            eagle = backend.load_eagle(heads, config.progress)
            return lambda table: MtpDrafter(eagle, uses, table=table), None
        if heads and heads.architecture == "sprig":
            taps, sprig = sprig_taps(_tappable(backend).layers), backend.load_sprig(heads)
            return lambda table: SprigDrafter(size, taps, sprig, uses, table=table), None
        if heads:
            clover = backend.load_heads(heads)
            return lambda table: HeadsDrafter(size, clover, alone=name != "auto", table=table), None
        if name not in ("auto", "sprig"):
            return lambda table: RecyclingDrafter(size) if name == "recycling" else LookupDrafter(), None
        model = backend.identity if config.heads is None and backend.verifies else None
        has_heads = bool(model and stamp(model.fingerprint, None))
        if name == "sprig" and not has_heads:
            raise InputError("the drafter 'sprig' needs heads, and this model has none; `forerun train` installs them")
        if config.mtp and not has_heads and (mtp := backend.load_mtp(config.progress)):
            return lambda table: MtpDrafter(mtp, table=table), None
        if not model:
            return lambda table: AutoDrafter(size, table=table), None
        taps = sprig_taps(model.layers)
        return lambda table: SprigDrafter(size, taps, None, uses, table=table), FoundHeads(backend, model)


def _tappable(backend: Backend[Any]) -> ModelIdentity:
    if not backend.identity:
        raise UnsupportedError("sprig heads and --record need a model whose layers can be read, and this one's cannot")
    return backend.identity
