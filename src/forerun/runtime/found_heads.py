"""Keeps each tenant's drafter on the heads that are installed for it."""

import warnings
from typing import Any
from weakref import WeakValueDictionary

from forerun.core.protocols import Backend, ModelIdentity, Sprig
from forerun.drafters.sprig import SprigDrafter
from forerun.errors import ForerunError, ModelError
from forerun.heads.installed import find_heads, stamp


class FoundHeads:
    """Tenants that get the same heads share their weights."""

    def __init__(self, backend: Backend[Any], model: ModelIdentity) -> None:
        self._backend, self._model = backend, model
        self._loaded = WeakValueDictionary[tuple[str, str], Sprig]()
        self._warned: set[str] = set()

    def follower(self, drafter: SprigDrafter, tenant: str | None) -> "Follower":
        follower = Follower(self, drafter, self._model.fingerprint, tenant)
        follower()
        return follower

    def load(self, tenant: str | None) -> Sprig | None:
        if not (heads := find_heads(self._model.fingerprint, tenant)):
            return None
        if heads.architecture != "sprig":
            raise ModelError(f"{heads.name} holds {heads.architecture} heads, which only --heads can give")
        key = heads.name, heads.tensors.stamp
        self._loaded[key] = sprig = self._loaded.get(key) or self._backend.load_sprig(heads)
        return sprig

    def warn(self, error: Exception) -> None:
        if str(error) not in self._warned:
            self._warned.add(str(error))
            warnings.warn(f"the installed heads are not used: {error}; see `forerun heads clear`", stacklevel=2)


class Follower:
    """Each call looks whether they have changed. It belongs on the thread that reads and writes tables."""

    def __init__(self, found: FoundHeads, drafter: SprigDrafter, fingerprint: str, tenant: str | None) -> None:
        self._found, self._drafter, self._owner = found, drafter, (fingerprint, tenant)
        self._stamp: object = []

    def __call__(self) -> None:
        try:
            if (now := stamp(*self._owner)) != self._stamp:
                self._stamp = now
                self._drafter.take_up(self._found.load(self._owner[1]))
        except (ForerunError, OSError) as error:  # whatever drafted before goes on
            self._found.warn(error)
