"""What the general path and the tuned one have in common."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from forerun.backends.checks import check_feeds, check_path
from forerun.backends.pytorch.cache import TreeCache
from forerun.backends.pytorch.head import TorchHead
from forerun.backends.pytorch.logits import DeviceLogits
from forerun.core.protocols import (
    Backend,
    Feed,
    Logits,
    ModelIdentity,
    Pass,
    PassResult,
    StateNeeds,
    States,
    TopK,
)
from forerun.errors import ModelError, UnsupportedError
from forerun.heads.spec import HeadWeights
from forerun.models.checkpoint import fingerprint_of
from forerun.models.json_config import parse_config

_MAX_CONTEXT = 2**24

TorchCacheT = TypeVar("TorchCacheT", bound=TreeCache)


def _context_of(config: Any) -> int:
    """Some rotary embeddings change with the longest position in a pass. They are used only while they do not."""
    context = getattr(config, "max_position_embeddings", None) or _MAX_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in rope, *(value for value in rope.values() if isinstance(value, dict)):
        if kind.get("rope_type") == "longrope":
            context = min(context, kind["original_max_position_embeddings"])
    return int(context)


def _cached_numbers(config: Any) -> int:
    """For each token. A config that does not say is taken at its dearest."""
    numbers = 0
    for index in range(getattr(config, "num_hidden_layers", 32)):
        layer = config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        heads = getattr(layer, "num_attention_heads", 1)
        head_dim = getattr(layer, "head_dim", None) or getattr(layer, "hidden_size", 4096) // heads
        numbers += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim
    return int(numbers)


class TorchBackend(Backend[TorchCacheT]):
    name = "torch"
    prefill_rows = 512
    samples_on_device = True
    _has_taps = True

    def __init__(self, model: Any) -> None:
        """`model` is a causal language model of transformers."""
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        self.vocab_size, self.max_context = int(self.config.vocab_size), _context_of(self.config)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.on_gpu = self.has_steps = self.device.type != "cpu"
        self.token_bytes = _cached_numbers(self.config) * self.dtype.itemsize

    @property
    def summary(self) -> str:
        gpu = self.device.type == "cuda"
        where = torch.cuda.get_device_name(self.device) if gpu else f"{self.device}, {torch.get_num_threads()} threads"
        return f"{where}, {str(self.dtype).removeprefix('torch.')}"

    def reserve_cache(self, size: float) -> None:
        """So many bytes of the device are its caches'."""
        self.cache_bytes = size

    @abstractmethod
    def _run(self, feeds: Sequence[Feed[TorchCacheT]], taps: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """The scored nodes' logits, and every node's states side by side, if they can be read."""

    @abstractmethod
    def _keep(self, cache: TorchCacheT, path: list[int]) -> None: ...

    @abstractmethod
    def keys_and_values(self, cache: TorchCacheT) -> list[tuple[Tensor, Tensor]]:
        """Each layer's, as [head, token, head_dim]."""

    @torch.no_grad()
    def forward(self, work: Pass[TorchCacheT]) -> PassResult:
        feeds, needs = work
        check_feeds(feeds, self.vocab_size, self.max_context)
        logits, states = self._run(feeds, needs.taps if needs else ())
        for feed in feeds:
            feed.cache.hold(feed.parents)
        return PassResult(DeviceLogits.of(logits, feeds), self._on_host(states, feeds, needs) if needs else None)

    def _on_host(self, states: Tensor | None, feeds: Sequence[Feed[TorchCacheT]], needs: StateNeeds) -> States:
        if states is None:
            raise ModelError(f"the hidden states of the architecture {self.config.model_type!r} cannot be read")
        if not needs.every_node and any(len(feed.tokens) > feed.n_logits for feed in feeds):
            parts = zip(states.split([len(feed.tokens) for feed in feeds]), feeds, strict=True)
            states = torch.cat([part[len(part) - feed.n_logits :] for part, feed in parts])
        # A copy, as a CUDA graph's output is overwritten by the next pass.
        values = states.unflatten(1, (len(needs.taps) + 1, -1)).to("cpu", torch.float32, copy=True)
        return States(needs.taps, values.numpy())

    @torch.no_grad()
    def commit(self, cache: TorchCacheT, path: list[int]) -> None:
        check_path(cache.parents, path)
        self._keep(cache, path)

    def top_k(self, logits: Logits, k: int) -> TopK:
        assert isinstance(logits, DeviceLogits)
        return TopK(logits.top.tokens[:, :k].copy(), logits.top.probabilities[:, :k].copy())

    @cached_property
    def identity(self) -> ModelIdentity | None:
        try:
            config = parse_config(self.config.to_dict())
        except ModelError:  # another family
            return None
        model, offset = self.model, config.family.safetensors.gain_offset

        @cache
        def fingerprint() -> str:
            weights = model.get_decoder().state_dict()
            try:
                return fingerprint_of(
                    config, lambda name: weights[name.removeprefix("model.")].float().cpu().numpy() + offset
                )
            except (KeyError, NotImplementedError):  # weights that are offloaded
                return ""

        name = Path(model.name_or_path).name if os.path.isdir(model.name_or_path) else model.name_or_path
        return ModelIdentity(name or "this", config, fingerprint) if self._has_taps else None

    def load_head(self, weights: object, progress: bool) -> TorchHead:
        if not isinstance(weights, HeadWeights):
            raise UnsupportedError("block drafters and Gemma 4's assistant do not run on the torch back end")
        return TorchHead(weights, self.model)
