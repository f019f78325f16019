"""A pass's logits, left on their device. Tokens are picked and ranked there, and come over in one copy."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from forerun.backends.pytorch.device import sent
from forerun.core.protocols import MAX_TOP_K, Feed, TopK
from forerun.core.sampling import Floats, Sampler

_UNDECIDED = -1
_WORD = 0xFFFFFFFF


def _mix(words: Tensor) -> Tensor:
    """A bijection of 32-bit words in which every bit moves every other."""
    for multiplier in 0x21F0AAAD, 0x735A2D97:
        words = (words ^ words >> 15) * multiplier & _WORD
    return words ^ words >> 15


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[row, token], from the row's seed and position alone. `seeds` holds two 32-bit words for each row."""
    keys = _mix(_mix(positions + seeds[:, 0] & _WORD) ^ seeds[:, 1])
    words = _mix(_mix(torch.arange(vocab_size, device=seeds.device)) ^ keys[:, None])
    return -(-((words >> 8 | 1) * 2.0**-24).log()).log()


def _sample(logits: Tensor, samplers: Sequence[Sampler], positions: Sequence[int]) -> Tensor:
    """What Sampler does on the host, for all rows at once."""
    options, vocab_size, device = [sampler.options for sampler in samplers], logits.shape[1], logits.device
    numbers = [(one.temperature, math.log(one.min_p) if one.min_p else -math.inf, one.top_p) for one in options]
    temperature, least, top_p = sent(numbers, device).T[:, :, None]
    words = [
        (*divmod(sampler.seed, 2**32), position, min(one.top_k or vocab_size, vocab_size))
        for sampler, position, one in zip(samplers, positions, options, strict=True)
    ]
    integers = sent(words, device)
    scores = (logits - logits.amax(1, keepdim=True)) / temperature
    if any(one.top_k or one.top_p < 1 for one in options):
        ranked = scores.sort(1, descending=True).values
        ranked = ranked.masked_fill(ranked < ranked.gather(1, integers[:, 3:] - 1), -math.inf)
        shares = ranked.softmax(1)
        kept = ((shares.cumsum(1) - shares < top_p) | (top_p == 1)) & (ranked > -math.inf)
        least = torch.maximum(least, ranked.gather(1, kept.sum(1, keepdim=True).clamp(min=1) - 1))
    keys = scores + gumbel_noise(integers[:, :2], integers[:, 2], vocab_size)
    return keys.masked_fill(scores < least, -math.inf).argmax(1)


class DeviceLogits:
    """A row is the token that its sampler picks. Where that takes the history, the row's values are fetched."""

    def __init__(self, values: Tensor, picks: np.typing.NDArray[np.int32], top: TopK) -> None:
        self._values, self._picks, self.top = values, picks, top

    @classmethod
    def of(cls, values: Tensor, feeds: Sequence[Feed[Any]]) -> "DeviceLogits":
        """`values` has a row for each scored node. This is where the host waits for the device."""
        values = values.float()
        decided: list[bool] = []
        sampled: list[tuple[int, Sampler, int]] = []
        for feed in feeds:
            sampler = feed.sampler if feed.sampler and feed.sampler.stateless else None
            if sampler and not sampler.greedy:
                first = feed.cache.length + 1 - sampler.prompt_length
                depths = feed.depths()[len(feed.tokens) - feed.n_logits :]
                sampled += [(row, sampler, first + depth) for row, depth in enumerate(depths, len(decided))]
            decided += [sampler is not None] * feed.n_logits
        best, picks = values.max(1)
        if sampled:
            rows, samplers, positions = zip(*sampled, strict=True)
            index = sent(rows, values.device)
            picks = picks.index_copy(0, index, _sample(values[index], samplers, positions))
        picks = picks.masked_fill(~best.isfinite(), _UNDECIDED)  # the host's sampler reports these
        top, tokens = values.topk(min(MAX_TOP_K, values.shape[1]))
        probabilities = (top - values.logsumexp(1, keepdim=True)).exp()
        host = torch.cat([picks[:, None].int(), tokens.int(), probabilities.view(torch.int32)], 1).cpu().numpy()
        host_tokens, host_probabilities = np.split(host[:, 1:], 2, axis=1)
        top_k = TopK(host_tokens, host_probabilities.view(np.float32))
        return cls(values, np.where(decided, host[:, 0], _UNDECIDED), top_k)

    def __len__(self) -> int:
        return len(self._picks)

    @overload
    def __getitem__(self, rows: int) -> Floats | int: ...
    @overload
    def __getitem__(self, rows: slice) -> "DeviceLogits": ...
    def __getitem__(self, rows: int | slice) -> "Floats | int | DeviceLogits":
        if isinstance(rows, slice):
            top = TopK(self.top.tokens[rows], self.top.probabilities[rows])
            return DeviceLogits(self._values[rows], self._picks[rows], top)
        pick = int(self._picks[rows])
        return self._values[rows].cpu().numpy() if pick == _UNDECIDED else pick

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Floats:
        return self._values.cpu().numpy().copy()
