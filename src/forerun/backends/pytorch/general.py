"""Any decoder of transformers that takes a 4D mask, run through its own `forward`."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.cache import GrowingCache
from forerun.backends.pytorch.products import FewRowProducts
from forerun.core.protocols import Feed
from forerun.errors import UnsupportedError

_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")
_MOST_PADDING = 16  # rows; a tree that is larger than another by more goes in a later call


class _Lanes(Cache):
    """The caches of one call, side by side. A lane's nodes are padded on the left, and so is its past."""

    def __init__(self, feeds: Sequence[Feed[GrowingCache]]) -> None:
        super().__init__(layers=[])
        self._feeds = feeds
        self.width = max(len(feed.tokens) for feed in feeds)
        self.slots = max(feed.cache.length + len(feed.tokens) for feed in feeds)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.slots - self.width

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        lanes = [
            feed.cache.store(layer_idx, keys[:, -len(feed.tokens) :], values[:, -len(feed.tokens) :])
            for feed, keys, values in zip(self._feeds, key_states, value_states, strict=True)
        ]
        keys, values = (self._stacked(parts) for parts in zip(*lanes, strict=True))
        return keys, values

    def _stacked(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0][None]
        stacked = parts[0].new_empty(len(parts), len(parts[0]), self.slots, parts[0].shape[2])
        for lane, part in zip(stacked, parts, strict=True):
            lane[:, : -part.shape[1]] = 0
            lane[:, -part.shape[1] :] = part
        return stacked


def _windows_of(config: Any) -> dict[str, int | None]:
    """How far back each kind of layer looks."""
    window = getattr(config, "sliding_window", None)
    known = {"full_attention": None, "sliding_attention": window}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    if unknown := sorted({*kinds, *getattr(config, "attention_layers", ())} - {*known, "global"}):
        raise UnsupportedError(f"recurrent or chunked layers, such as its {unknown[0]} ones, cannot verify a tree")
    return {kind: known[kind] for kind in kinds}


class GeneralBackend(TorchBackend[GrowingCache]):
    pads_trees = True
    shares_pages = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if model.config.is_encoder_decoder:
            raise UnsupportedError("it is an encoder-decoder model")
        if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
            raise UnsupportedError(f"its attention, {attention}, takes no tree mask; load it with 'sdpa' or 'eager'")
        self._windows = _windows_of(self.config)
        self._trims_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._products = FewRowProducts(model)
        decoder = model.get_decoder()
        self._final_norm = next((getattr(decoder, name) for name in _FINAL_NORMS if getattr(decoder, name, None)), None)
        self._layers = getattr(decoder, "layers", ())
        self._has_taps = bool(self._layers and self._final_norm)

    def open(self) -> GrowingCache:
        return GrowingCache()

    def fork(self, cache: GrowingCache, length: int) -> GrowingCache:
        return cache.fork(length)

    def keys_and_values(self, cache: GrowingCache) -> list[tuple[Tensor, Tensor]]:
        return [
            (keys[:, : cache.length], values[:, : cache.length]) for _, (keys, values) in sorted(cache.layers.items())
        ]

    def _keep(self, cache: GrowingCache, path: list[int]) -> None:
        cache.commit(path)

    def _run(self, feeds: Sequence[Feed[GrowingCache]], taps: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        groups: list[list[int]] = []
        for index in sorted(range(len(feeds)), key=lambda index: len(feeds[index].tokens)):
            if not groups or len(feeds[index].tokens) > len(feeds[groups[-1][0]].tokens) + _MOST_PADDING:
                groups.append([])
            groups[-1].append(index)
        results: dict[int, tuple[Tensor, Tensor | None]] = {}
        for group in groups:
            results.update(zip(group, self._call([feeds[index] for index in group], taps), strict=True))
        states = [states for _, (_, states) in sorted(results.items()) if states is not None]
        return torch.cat([results[index][0] for index in range(len(feeds))]), torch.cat(states) if states else None

    def _call(self, feeds: Sequence[Feed[GrowingCache]], taps: tuple[int, ...]) -> list[tuple[Tensor, Tensor | None]]:
        """Each feed's logits and hidden states."""
        lanes = _Lanes(feeds)
        inputs = np.zeros((2, len(feeds), lanes.width), np.int64)
        for lane, feed in enumerate(feeds):
            inputs[:, lane, -len(feed.tokens) :] = feed.tokens, np.add(feed.depths(), feed.cache.length)
        tokens, positions = torch.from_numpy(inputs).to(self.device)
        masks = {kind: self._mask(feeds, lanes, window) for kind, window in self._windows.items()}
        trimming = {"logits_to_keep": max(1, *(feed.n_logits for feed in feeds))} if self._trims_logits else {}
        tapped = [*(self._layers[tap] for tap in taps), self._final_norm] if self._final_norm else []
        inputs_of: dict[Any, Tensor] = {}
        with ExitStack() as stack:
            stack.enter_context(self._products.for_rows(tokens.numel()))
            for module in set(tapped):  # a layer may add to its input in place
                hook = module.register_forward_pre_hook(lambda own, given: inputs_of.update({own: given[0].clone()}))
                stack.enter_context(hook)
            logits = self.model(
                input_ids=tokens,
                position_ids=positions,
                attention_mask=masks if len(masks) > 1 else masks.popitem()[1],
                cache=lanes,
                use_cache=True,
                return_dict=True,
                **trimming,
            ).logits
        states = torch.cat([inputs_of[module] for module in tapped], -1) if inputs_of else None
        return [
            (
                logits[lane, logits.shape[1] - feed.n_logits :],
                None if states is None else states[lane, -len(feed.tokens) :],
            )
            for lane, feed in enumerate(feeds)
        ]

    def _mask(self, feeds: Sequence[Feed[GrowingCache]], lanes: _Lanes, window: int | None) -> Tensor:
        seen = np.zeros((len(feeds), 1, lanes.width, lanes.slots), bool)
        seen[..., -1] = True  # a row of padding must see something
        for lane, feed in enumerate(feeds):
            past, nodes = feed.cache.length, len(feed.tokens)
            rows = seen[lane, 0, -nodes:, -(past + nodes) :]
            rows[:, :past], rows[:, past:] = True, feed.ancestry()
            if window:
                positions = np.concatenate([np.arange(past), np.add(feed.depths(), past)])
                rows &= positions[past:, None] - positions < window
        hidden = torch.from_numpy(~seen).to(self.device)
        return torch.zeros_like(hidden, dtype=self.dtype).masked_fill_(hidden, torch.finfo(self.dtype).min)
