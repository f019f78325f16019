"""The one place where an engine is put together."""

import math
import warnings
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any

from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import default_cache_gb, usable_memory
from forerun.checkpoint.files import ModelFiles
from forerun.config import HEAD_ARCHITECTURES, NETWORKS, EngineConfig
from forerun.core.budget import AdaptiveBudget, Budget, FixedBudget
from forerun.core.costs import PassCosts
from forerun.core.engine import Engine
from forerun.core.gate import Gate
from forerun.core.prefixes import PAGE_TOKENS, other_pages
from forerun.core.protocols import Backend, Drafter, ModelIdentity
from forerun.core.scheduler import Limits
from forerun.core.stepped_costs import SteppedCosts
from forerun.drafting.auto import AutoDrafter, Use
from forerun.drafting.baselines.lookup import LookupDrafter
from forerun.drafting.baselines.recycling import TEMPLATE, RecyclingDrafter
from forerun.drafting.drafter import Sources, TenantsDrafter
from forerun.drafting.networks.draft_model import DraftModel
from forerun.drafting.rounds import Rounds
from forerun.drafting.tables.starter import starter_table
from forerun.drafting.tables.store import TableName, TableStore
from forerun.errors import InputError, UnsupportedError, check_integer
from forerun.heads.files import read_heads
from forerun.heads.published.kinds import read_published
from forerun.runtime.cost_store import CostStore
from forerun.runtime.disk_cache.store import DiskPrefixes
from forerun.runtime.disk_cache.writer import PrefixWriter
from forerun.runtime.draft_checkpoint import DraftCheckpoint
from forerun.runtime.networks import FoundNetworks, load_rounds
from forerun.runtime.recorder import FeatureRecorder
from forerun.runtime.runner import Runner
from forerun.runtime.tenants import Loaded, NetworkFinder, Tenants
from forerun.runtime.threaded import ThreadedRunner


def spare_gb(backend: Backend[Any]) -> float:
    """What one cache may take without crowding out the weights, or the machine's other programs."""
    spare = usable_memory() - backend.weights.bytes_read(1) if isinstance(backend, NativeBackend) else 0
    return max(default_cache_gb(), spare / 1e9)


def _max_context(backend: Backend[Any], cache_tokens: int) -> int:
    held = bisect_right(
        range(1, cache_tokens + 1),
        cache_tokens,
        key=lambda length: length + PAGE_TOKENS * other_pages(backend, length),
    )
    if held < 2 * PAGE_TOKENS:
        raise InputError(f"--cache-gb holds only {held} tokens of this model; it needs {2 * PAGE_TOKENS}")
    return min(backend.max_context, held - PAGE_TOKENS)


class Builder:
    """It checks its config when it is made, which can be before a model is downloaded."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, name = config, config.drafter
        heads = None if config.heads is None or config.heads is False else read_heads(config.heads)
        if heads and config.draft_model is not None:
            raise InputError("a draft model goes with the drafter 'auto' only, and not with heads")
        draft_files = None if config.draft_model is None else ModelFiles(config.draft_model)
        if draft_files and (heads := read_published(draft_files)):
            draft_files = None
        self.heads = heads
        if config.tree_nodes and name == "recycling":
            check_integer("tree_nodes", config.tree_nodes, 1, len(TEMPLATE))
        if name == "none" and (config.tree_nodes or 1) > 1:
            warnings.warn("tree_nodes has no effect with the drafter 'none'", stacklevel=3)
        if not heads and name in NETWORKS and name != "mtp" and config.heads is False:
            raise _needs_heads(name, "")
        if heads and name not in ("auto", heads.architecture):
            raise InputError(
                f"the heads {heads.name} are for the drafters {heads.architecture!r} and 'auto', not {name!r}"
            )
        if draft_files and name != "auto":
            raise InputError("a draft model goes with the drafter 'auto' only")
        self._draft_model = draft_files and DraftCheckpoint(draft_files)

    def build(
        self,
        backend: Backend[Any],
        table: TableName,
        *,
        threaded: bool = False,
        prefix_gb: float = 0,
        whole_pages: bool = False,
        alone_gb: float | None = None,
        paces_prompts: bool = True,
        new_drafter: Callable[[bool], Drafter] | None = None,
    ) -> Runner:
        """A `threaded` runner steps by itself, for any number of callers. Any other is stepped by its one caller.

        `prefix_gb` of the cache may hold prefixes; `whole_pages` and `paces_prompts` are as in Limits.
        The default cache bounds
        only a batch, so `alone_gb` may bound a request that runs alone. `new_drafter` replaces the config's drafter
        with one that is there to learn, and so is never skipped. It is told whether there is room for a table.
        """
        config = self.config
        if new_drafter and not backend.verifies:
            raise InputError("nothing can be learned for drafting: this model's cache cannot drop a rejected token")
        if not backend.verifies and (config.drafter not in ("auto", "none") or config.draft_model or config.tree_nodes):
            warnings.warn("nothing is drafted: this model's cache cannot drop a rejected token", stacklevel=3)
        if config.tree_nodes:
            check_integer(f"tree_nodes, on the {backend.name} back end,", config.tree_nodes, 1, backend.max_drafts + 1)
        if EngineConfig.max_batch != config.max_batch > backend.max_batch:
            warnings.warn(f"max_batch is lowered to {backend.max_batch}, which is all that fits", stacklevel=3)
        gate, tenants, drafter = Gate(always_open=bool(new_drafter or config.tree_nodes)), None, None
        if backend.verifies and (new_drafter or config.drafter != "none"):
            network_for = _no_network if new_drafter else self._network_finder(backend, table.digest, gate)
            new_drafter = new_drafter or partial(self._drafter, backend.vocab_size)
            tenants = Tenants(partial(self._load, table, new_drafter), network_for)
            if config.drafter in NETWORKS and not tenants.usual_network:
                raise _needs_heads(config.drafter, ", and this model has none")
            drafter = TenantsDrafter(
                tenants.sources_of, new_drafter(False), chains=0 if backend.branches else backend.max_depth
            )
        rounds = tenants and tenants.usual_network
        token_bytes = backend.token_bytes + (rounds.network.token_bytes if rounds else 0)
        cache_gb = config.cache_gb
        if backend.cache_bytes:
            cache_gb = min(backend.cache_bytes / 1e9, cache_gb or math.inf)
        cache_tokens = int(1e9 * (cache_gb or default_cache_gb())) // token_bytes
        longest_gb = cache_gb or alone_gb
        max_context = _max_context(backend, int(1e9 * longest_gb) // token_bytes) if longest_gb else backend.max_context
        budget, cost_store = self._budget(backend, table, drafts=bool(drafter))
        limits = Limits(
            max_batch=config.max_batch,
            cache_tokens=cache_tokens,
            prefix_tokens=1e9 * prefix_gb / token_bytes,
            paces_prompts=threaded and paces_prompts,
            whole_pages=whole_pages,
        )
        recorder = FeatureRecorder(_tappable(backend), 1e9 * config.record_gb) if config.record else None
        disk = None
        if config.disk_cache_gb:
            assert isinstance(backend, NativeBackend)
            writer = PrefixWriter(1e9 * config.disk_cache_gb, cache_tokens * token_bytes / 2, lambda: bool(slots))
            disk = DiskPrefixes(backend, writer, tenants.network_of if tenants else lambda request: None, whole_pages)
        engine = Engine(backend, drafter, budget, gate, limits, recorder, disk)
        slots = engine.scheduler.slots
        kind = ThreadedRunner if threaded else Runner
        return kind(engine, tenants, max_context, None if config.learn is False else cost_store, recorder, disk)

    def _budget(self, backend: Backend[Any], table: TableName, *, drafts: bool) -> tuple[Budget, CostStore | None]:
        if nodes := self.config.tree_nodes if drafts else 1:
            return FixedBudget(nodes), None
        new_costs: Callable[..., PassCosts] = partial(PassCosts, weights_read=backend.weights_read)
        if backend.has_steps:
            new_costs = partial(SteppedCosts, weights_read=backend.weights_read, on_gpu=backend.on_gpu)
        store = CostStore(table.model_label, backend.summary, new_costs) if table.model_label else None
        return AdaptiveBudget(
            store.costs if store else new_costs(None), padded=backend.pads_trees, max_drafts=backend.max_drafts
        ), store

    def _drafter(self, vocab_size: int, with_table: bool) -> Drafter:
        if (name := self.config.drafter) in ("recycling", "lookup"):
            return RecyclingDrafter(vocab_size) if name == "recycling" else LookupDrafter()
        return AutoDrafter(vocab_size, Use.ALL if name == "auto" else Use.NOISE, table=with_table)

    def _load(
        self, table: TableName, new_drafter: Callable[[bool], Drafter], tenant: str | None, with_table: bool
    ) -> Loaded:
        drafter, name = new_drafter(with_table), self.config.drafter
        if not isinstance(drafter, AutoDrafter) or name != "auto":
            return Loaded(Sources(drafter, own_names=() if isinstance(drafter, AutoDrafter) else (name,)), None)
        store = TableStore(drafter.core, table, tenant) if drafter.has_table and table.model_label else None
        if not store:
            starter_table(*(table[1:] if drafter.has_table else ("", None))).add_to(drafter.core)
        names = ("table", "copying") if drafter.has_table else ("copying",)
        return Loaded(Sources(drafter, own_names=names), store if self.config.learn else None)

    def _network_finder(self, backend: Backend[Any], tokenizer_digest: str, gate: Gate) -> NetworkFinder:
        """At most one network drafts: that which was given, or else one that is found."""
        config, network = self.config, None
        if self._draft_model:
            draft = self._draft_model.load(backend, tokenizer_digest, config.progress)
            network = Rounds(DraftModel(draft, backend.vocab_size), gate)
        elif self.heads:
            _tappable(backend)
            network = load_rounds(backend, self.heads, gate, config.progress)
        elif config.drafter in ("auto", *NETWORKS) and backend.identity:
            return FoundNetworks(backend, backend.identity, config, gate)
        return lambda tenant, current: network


def _no_network(tenant: object, current: Rounds | None) -> None:
    return None


def _needs_heads(drafter: str, cause: str) -> InputError:
    made = f"; `forerun train --arch {drafter}` makes them" * (drafter in HEAD_ARCHITECTURES)
    return InputError(f"the drafter {drafter!r} needs heads (--heads){cause}{made}")


def _tappable(backend: Backend[Any]) -> ModelIdentity:
    if not (backend.identity and backend.identity.fingerprint()):
        raise UnsupportedError("heads and --record need a model whose layers can be read, and this one's cannot")
    return backend.identity
