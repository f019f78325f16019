"""Loading, saving and evicting what drafts for each tenant."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

from forerun.core.request import Request
from forerun.drafting.drafter import Sources
from forerun.drafting.network import DraftNetwork
from forerun.drafting.rounds import Rounds
from forerun.drafting.tables.store import TableStore

MAX_TABLES = 8  # in memory, at 31 MB each
SAVE_SECONDS = 30  # between two saves, at least
FOLLOW_SECONDS = 2
_SAVING_SHARE = 0.01  # of the time, at most


NetworkFinder = Callable[[Any, Rounds | None], Rounds | None]  # takes a tenant, and the network that it has


class Loaded(NamedTuple):
    sources: Sources
    store: TableStore | None  # if what its drafter learns is kept


class Tenants:
    """A new tenant's table takes the place of the one that has been idle longest.

    If all are in use, that tenant drafts without a table until its requests have ended. Tables and heads are read and
    written on a thread of their own.
    """

    def __init__(self, load: Callable[[Any, bool], Loaded], network_for: NetworkFinder) -> None:
        """`load` takes a tenant, and whether there is room for its table."""
        self._load, self._network_for = load, network_for
        self.usual_network = network_for(None, None)  # kept, so that it is loaded by the time of the first tenant
        self._tenants: dict[Hashable, Future[Loaded]] = {}  # the least recently used first
        self._without_table: set[Hashable] = set()
        self._requests = Counter[Hashable]()
        self._stores: set[TableStore] = set()
        self._next_save = self._next_follow = 0.0
        self.start()

    def start(self) -> None:
        """Also in a forked child, which has none of its parent's threads."""
        self.disk_lock = threading.RLock()
        self._disk = ThreadPoolExecutor(1, "tables")

    def sources_of(self, request: Request) -> Sources:
        return self._tenants[request.tenant].result().sources

    def network_of(self, request: Request) -> DraftNetwork | None:
        return rounds.network if (rounds := self.sources_of(request).rounds) else None

    def preload(self, tenant: Hashable) -> Loaded:
        self._tenants[tenant] = loading = Future[Loaded]()
        loading.set_result(self._swap(None, tenant, True))
        return loading.result()

    def acquire(self, tenant: Hashable, requests: int) -> Future[Loaded]:
        self._requests[tenant] += requests
        loading = self._tenants.pop(tenant, None)
        if not loading:
            full = len(self._tenants) - len(self._without_table) >= MAX_TABLES
            idle = [other for other, loaded in self._tenants.items() if other not in self._requests and loaded.done()]
            if full and not idle:
                self._without_table.add(tenant)
            evicted = self._tenants.pop(idle[0]) if full and idle else None
            loading = self._disk.submit(self._swap, evicted, tenant, tenant not in self._without_table)
        self._tenants[tenant] = loading
        return loading

    def release(self, tenant: Hashable) -> None:
        self._requests -= Counter([tenant])
        loading = self._tenants[tenant]
        if tenant not in self._requests and (tenant in self._without_table or (loading.done() and loading.exception())):
            self._without_table.discard(tenant)
            del self._tenants[tenant]

    def save(self) -> None:
        start = monotonic()
        with self.disk_lock:
            for store in list(self._stores):
                store.save()
        self._next_save = start + max(SAVE_SECONDS, (monotonic() - start) / _SAVING_SHARE)

    def save_if_due(self) -> None:
        if monotonic() >= self._next_save and any(store.unsaved for store in list(self._stores)):
            self._next_save = monotonic() + SAVE_SECONDS
            with suppress(RuntimeError):  # Python is shutting down, and the last save is still to come
                self._disk.submit(self.save)

    def follow_if_due(self) -> None:
        """Gives each tenant the heads that have been installed since."""
        if monotonic() >= self._next_follow:
            self._next_follow = monotonic() + FOLLOW_SECONDS
            ready = {
                tenant: one.result() for tenant, one in self._tenants.items() if one.done() and not one.exception()
            }
            with suppress(RuntimeError):  # Python is shutting down
                self._disk.submit(self._follow, ready)

    def _follow(self, ready: dict[Hashable, Loaded]) -> None:
        with self.disk_lock:
            for tenant, (sources, _) in ready.items():
                sources.rounds = self._network_for(tenant, sources.rounds)

    def _swap(self, evicted: Future[Loaded] | None, tenant: Hashable, with_table: bool) -> Loaded:
        with self.disk_lock:
            if evicted and not evicted.exception() and (store := evicted.result().store):
                store.save()
                self._stores.remove(store)
            loaded = self._load(tenant, with_table)
            loaded.sources.rounds = self._network_for(tenant, None)
            if loaded.store:
                self._stores.add(loaded.store)
            return loaded
