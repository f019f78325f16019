"""The scheduler's PrefixStore: which prefixes go to the disk, and which come back."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from forerun import _native
from forerun.backends.native.backend import NativeBackend
from forerun.core.prefixes import Prefix, needs_long, reusable
from forerun.core.request import Request
from forerun.drafting.network import DraftNetwork, StoredState
from forerun.runtime.disk_cache.folder import PrefixFolder, root
from forerun.runtime.disk_cache.manifest import DraftLayout, Layout, Manifest, laid_out
from forerun.runtime.disk_cache.writer import PrefixWriter

_LEAST_TOKENS = 64  # that a stored prefix must save
_READS_PER_TOKEN = 32  # a stored prefix is read whole. Computing a token takes at least as long as reading so many
_READERS = 4


class DiskPrefixes:
    def __init__(
        self,
        backend: NativeBackend,
        writer: PrefixWriter,
        network_of: Callable[[Request], DraftNetwork | None],
        whole_pages: bool,
    ) -> None:
        """`whole_pages` is as in PrefixCache."""
        self.writer, self._backend, self._network_of, self._whole_pages = writer, backend, network_of, whole_pages
        keys = (f"{backend.cache_key}{pace}".encode() for pace in ("", " long"))
        self._names = [f"{backend.label}.{hashlib.sha256(key).hexdigest()[:16]}" for key in keys]  # by is_long
        self._start_readers()

    def start(self) -> None:
        """In a forked child, which has none of its parent's threads."""
        self.writer.start()
        self._start_readers()

    def _start_readers(self) -> None:
        self._finders, self._readers = (ThreadPoolExecutor(_READERS, "prefixes") for _ in range(2))

    def write(self, request: Request, prefix: Prefix) -> None:
        if len(prefix.tokens) > _LEAST_TOKENS:
            network = self._network_of(request)
            draft = network.stored(prefix.snapshot) if network else None
            self.writer.add(self._folder_of(request, prefix.is_long), *laid_out(prefix, draft))

    def read(self, request: Request, tokens: Sequence[int], known: int) -> Future[Prefix | None] | None:
        least = known + max(_LEAST_TOKENS, known // _READS_PER_TOKEN)
        with suppress(RuntimeError):  # Python is shutting down
            if len(tokens) > least:
                folder = self._folder_of(request, is_long := needs_long(self._backend, request))
                like = self._backend.open_long() if is_long else self._backend.open()
                return self._finders.submit(self._find, folder, like, tokens, least, self._network_of(request))
        return None

    def _folder_of(self, request: Request, is_long: bool) -> PrefixFolder:
        key = f".key-{hashlib.sha256(str(request.tenant).encode()).hexdigest()[:16]}" if request.tenant else ""
        return self.writer.folder(root() / (self._names[is_long] + key))

    def _find(
        self,
        folder: PrefixFolder,
        like: _native.KvCache,
        prompt: Sequence[int],
        least: int,
        network: DraftNetwork | None,
    ) -> Prefix | None:
        tokens = np.array(prompt, np.int32)
        shared = {one: reusable(one.prefix, tokens, self._whole_pages) for _, one in folder.manifests()}
        while shared := {one: length for one, length in shared.items() if length >= max(least, one.prefix.earliest)}:
            present = folder.present()
            best = max(shared, key=shared.__getitem__)
            if (length := best.model.usable(shared[best], present)) < shared[best]:
                shared[best] = length
            elif cache := self._read(folder, best.model, like, length):
                folder.touch(best)
                return Prefix(None, tokens[:length], cache, [], self._snapshot(folder, best, network))
        return None

    def _read(self, folder: PrefixFolder, layout: Layout, like: _native.KvCache, length: int) -> _native.KvCache | None:
        """Without one, the folder has learned which pieces are damaged."""
        pieces = layout.pieces(cache := like.blank(length, layout.dropped))
        return cache if all(list(self._readers.map(folder.read_piece, pieces, pieces.values()))) else None

    def _snapshot(self, folder: PrefixFolder, manifest: Manifest, network: DraftNetwork | None) -> Any:
        """None for another drafter's, or a damaged one. The network then starts from the tokens that follow."""
        draft: DraftLayout | None = manifest.draft
        if not (draft and network and draft.key == network.key):
            return None
        waiting = np.empty(draft.waiting_shape, np.float32)
        cache = self._read(folder, draft.cache, network.open(), draft.cache.length)
        if not (cache and folder.read_piece(draft.waiting, waiting.reshape(-1).view(np.uint8))):
            return None
        return network.restored(StoredState(draft.key, cache, list(draft.positions), waiting, draft.end))
