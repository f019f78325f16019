"""The network that drafts for a tenant when none was given: installed heads, or shipped ones, or the MTP layer."""

import warnings
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from forerun.config import EngineConfig
from forerun.core.gate import Gate
from forerun.core.protocols import Backend, ModelIdentity
from forerun.drafting.networks.head import HeadNetwork
from forerun.drafting.rounds import Rounds
from forerun.errors import ForerunError, ModelError
from forerun.heads.files import TrainedHeads
from forerun.heads.installed import find_heads, shipped_heads, stamp


class FoundNetworks:
    """Tenants that get the same heads share them, so that those run once for a pass."""

    def __init__(self, backend: Backend[Any], model: ModelIdentity, config: EngineConfig, gate: Gate) -> None:
        self._backend, self._model, self._config, self._gate = backend, model, config, gate
        self._loaded = WeakValueDictionary[object, Rounds]()
        self._failed: set[object] = set()

    def __call__(self, tenant: Any, current: Rounds | None) -> Rounds | None:
        """Looks whether the tenant's heads have changed. It belongs on the thread that reads and writes tables."""
        if self._config.heads is False:
            return self._mtp
        key: object = None
        try:
            if (key := (stamp(self._model, tenant), bool(tenant))) not in self._failed:
                if rounds := self._loaded.get(key) or self._load(find_heads(self._model, tenant)):
                    self._loaded[key] = rounds
                return rounds or self._mtp
        except (ForerunError, OSError) as error:
            if key not in self._failed:
                warnings.warn(f"the installed heads are not used: {error}; see `forerun heads clear`", stacklevel=2)
            self._failed.add(key)
        return current or self._load(shipped_heads(self._model)) or self._mtp

    def _load(self, heads: TrainedHeads | None) -> Rounds | None:
        if not heads or self._config.drafter not in ("auto", heads.architecture):
            return None
        if not (rounds := self._loaded.get(key := (heads.name, heads.tensors.stamp))):
            head = self._backend.load_head(heads.weights_for(self._model), False)
            self._loaded[key] = rounds = Rounds(HeadNetwork(head), self._gate)
        return rounds

    @cached_property
    def _mtp(self) -> Rounds | None:
        try:
            if self._config.mtp and self._config.drafter == "auto" and (weights := self._backend.mtp):
                return Rounds(HeadNetwork(self._backend.load_head(weights, self._config.progress)), self._gate)
        except ModelError as error:  # the model itself can do without
            warnings.warn(f"the model's MTP layer does not draft: {error}", stacklevel=2)
        return None
