"""Loading a draft network, and finding one when none was given."""

import sys
import warnings
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from forerun.config import EngineConfig
from forerun.core.gate import Gate
from forerun.core.protocols import Backend, ModelIdentity
from forerun.drafting.acceptance import AcceptanceWatch
from forerun.drafting.network import DraftNetwork
from forerun.drafting.networks.assistant import AssistantNetwork
from forerun.drafting.networks.block import BlockNetwork
from forerun.drafting.networks.head import HeadNetwork
from forerun.drafting.rounds import Rounds
from forerun.errors import ForerunError, ModelError
from forerun.heads.assistant import AssistantWeights
from forerun.heads.block import BlockWeights
from forerun.heads.files import TrainedHeads
from forerun.heads.installed import find_heads, shipped_heads, stamp
from forerun.heads.published.base import PublishedDrafter
from forerun.heads.published.finding import drafter_in, find_published, is_downloaded, known_pair, pair_advice
from forerun.models.checkpoint import Checkpoint


def load_network(backend: Backend[Any], drafter: TrainedHeads | PublishedDrafter, progress: bool) -> DraftNetwork:
    assert backend.identity
    weights = drafter.weights_for(backend.identity)
    loaded = backend.load_head(weights, progress)
    drafter.files.remember()
    if isinstance(weights, BlockWeights):
        return BlockNetwork(loaded)
    return AssistantNetwork(loaded) if isinstance(weights, AssistantWeights) else HeadNetwork(loaded)


def load_rounds(backend: Backend[Any], drafter: TrainedHeads | PublishedDrafter, gate: Gate, progress: bool) -> Rounds:
    watch = AcceptanceWatch(drafter.name) if isinstance(drafter, PublishedDrafter) else None
    return Rounds(load_network(backend, drafter, progress), gate, watch)


def drafter_of(model: Checkpoint, name: str) -> str:
    """What would draft for a model that is known by this name, beside the table and copying. It loads no weights."""
    files = model.files
    if files.companion:
        return drafter_in(files.beside(files.companion)).architecture
    if (pair := known_pair(files, name)) and is_downloaded(pair):
        return pair
    heads = find_heads(model.identity, None)
    own = f"{heads.architecture} heads" if heads else "MTP layer" if model.mtp_tensors.by_name else ""
    return "; ".join(filter(None, (own, pair and f"--with-drafter pulls {pair}")))


class FoundNetworks:
    """The first there is: a published drafter, installed heads, shipped heads, the model's MTP layer.

    Tenants that get the same heads share them, so that those run once for a pass.
    """

    def __init__(self, backend: Backend[Any], model: ModelIdentity, config: EngineConfig, gate: Gate) -> None:
        self._backend, self._model, self._config, self._gate = backend, model, config, gate
        self._loaded = WeakValueDictionary[object, Rounds]()
        self._failed: set[object] = set()

    def __call__(self, tenant: Any, current: Rounds | None) -> Rounds | None:
        """Looks whether the tenant's heads have changed. It belongs on the thread that reads and writes tables."""
        if self._config.heads is False:
            return self._mtp
        if self._published:
            return self._published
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
            self._loaded[key] = rounds = load_rounds(self._backend, heads, self._gate, False)
        return rounds

    @cached_property
    def _published(self) -> Rounds | None:
        config, files = self._config, self._model.files
        try:
            drafter = files and find_published(files, mtp=config.mtp)
            if drafter and config.drafter in ("auto", drafter.architecture):
                return load_rounds(self._backend, drafter, self._gate, config.progress)
        except (ModelError, OSError) as error:  # the model itself can do without
            warnings.warn(f"the model's drafter is not used: {error}", stacklevel=2)
            return None
        if (
            files
            and config.progress
            and not files.companion
            and (pair := known_pair(files))
            and not is_downloaded(pair)
        ):
            print(pair_advice(files, pair), file=sys.stderr, flush=True)
        return None

    @cached_property
    def _mtp(self) -> Rounds | None:
        try:
            if self._config.mtp and self._config.drafter in ("auto", "mtp") and (weights := self._backend.mtp):
                network = HeadNetwork(self._backend.load_head(weights, self._config.progress))
                return Rounds(network, self._gate, AcceptanceWatch(network.name))
        except ModelError as error:  # the model itself can do without
            warnings.warn(f"the model's MTP layer does not draft: {error}", stacklevel=2)
        return None
