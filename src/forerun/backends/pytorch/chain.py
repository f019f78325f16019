"""Any other causal model of transformers, recurrent ones too. It runs on its own cache, so it verifies no tree."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.backends.pytorch.base import TorchBackend
from forerun.backends.pytorch.cache import TreeCache
from forerun.core.protocols import Feed, Pass

_RECORDED_ROWS = 32


class ChainCache(TreeCache):
    """The tokens are the truth. Whenever the model's cache does not hold just those, it is computed again."""

    def __init__(self, tokens: Sequence[int] = (), past: Any = None) -> None:
        super().__init__(len(tokens))
        self.tokens, self.past = list(tokens), past
        self.held = 0 if past is None else len(tokens)  # by `past`
        self.chain: list[int] = []  # of the last pass
        self.recorded = False  # whether `past` can drop the end of that chain


def _state_bytes(past: Any) -> int:
    layers = [vars(layer) for layer in getattr(past, "layers", ())]
    kinds = (layer.get(kind) or {} for layer in layers for kind in ("conv_states", "recurrent_states"))
    return sum(state.nbytes for states in kinds for state in states.values() if state is not None)


class ChainBackend(TorchBackend[ChainCache]):
    shares_pages = branches = _has_taps = False
    forgets = True

    def __init__(self, model: Any, *, rewinds: bool, continues: bool) -> None:
        """Whether its cache `rewinds` over rejected tokens, and whether it `continues` with more than one token.

        One that rewinds and does not continue takes several tokens all the same if it records a state for each.
        """
        super().__init__(model)
        self.verifies, self._continues = rewinds, continues
        if rewinds and not continues:
            self.prefill_rows = _RECORDED_ROWS
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "state" if "state" in self._parameters else "cache"  # RWKV's, or everyone else's
        self.forward(Pass([Feed.chain(cache := self.open(), [0], 1)]))
        self.state_bytes = max(1, _state_bytes(cache.past))
        self._has_cache = cache.past is not None

    @property
    def summary(self) -> str:
        drafting = "drafts are chains" if self.verifies else "its cache allows no drafting"
        return f"{super().summary}; {drafting if self._has_cache else 'with no cache, every step reads the whole text'}"

    def open(self) -> ChainCache:
        return ChainCache()

    def fork(self, cache: ChainCache, length: int) -> ChainCache:
        return ChainCache(cache.tokens[:length], copy.deepcopy(cache.past) if cache.held == length else None)

    def keys_and_values(self, cache: ChainCache) -> list[tuple[Tensor, Tensor]]:
        return [(layer.keys[0], layer.values[0]) for layer in cache.past.layers]

    def _run(self, feeds: Sequence[Feed[ChainCache]], taps: tuple[int, ...]) -> tuple[Tensor, None]:
        if any(feed.depths()[-1] < len(feed.tokens) - 1 for feed in feeds):
            raise ValueError("this model verifies chains, and not trees")
        return torch.cat([self._extend(feed) for feed in feeds]), None

    def _extend(self, feed: Feed[ChainCache]) -> Tensor:
        cache, logits = feed.cache, []
        if cache.held != cache.length or cache.past is None:
            cache.past, cache.held = None, 0
        tokens, cache.held = cache.tokens[cache.held :] + feed.tokens, -1  # until the model has got through
        cache.recorded = self.verifies and cache.past is not None
        if cache.recorded:
            cache.past.activate_past_recording(
                recurrent_states_to_keep=feed.n_logits if self._continues else len(tokens)
            )
        start = cache.length + len(feed.tokens) - len(tokens)
        for piece in (
            [tokens] if self._continues or self.verifies or cache.past is None else [[token] for token in tokens]
        ):
            ids = torch.tensor([piece], device=self.device)
            positions = torch.arange(start, start := start + len(piece), device=self.device)[None]
            options = {"position_ids": positions, "logits_to_keep": max(1, feed.n_logits), self._cache_name: cache.past}
            options = {name: value for name, value in options.items() if name in self._parameters}
            output = self.model(input_ids=ids, use_cache=True, return_dict=True, **options)
            cache.past = getattr(output, self._cache_name, None)
            logits.append(output.logits[0])
        cache.chain, cache.held = feed.tokens, cache.length + len(feed.tokens)
        rows = torch.cat(logits)
        return rows[len(rows) - feed.n_logits :]

    def _keep(self, cache: ChainCache, path: list[int]) -> None:
        if cache.recorded and path:
            cache.past.crop(len(path) - len(cache.chain))
            cache.held = cache.length + len(path)
        cache.tokens += cache.chain[: len(path)]
        cache.advance(len(path))
