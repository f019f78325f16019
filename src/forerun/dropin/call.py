"""One call of `generate`, from where transformers has prepared it: its rows as requests, and its result."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation import logits_process as processors
from transformers.generation import stopping_criteria as criteria

from forerun.backends.pytorch.base import TorchBackend
from forerun.config import SamplingParams
from forerun.core.request import Request
from forerun.core.sampling import Floats, Sampler
from forerun.errors import UnsupportedError
from forerun.runtime.job import Job
from forerun.runtime.runner import Runner

_WARPERS = ("Temperature", "TopK", "TopP", "TopH", "MinP", "Typical", "Epsilon", "Eta")
# These treat each row by itself and remember nothing, so the rows of a batch may run ahead of each other.
_ROW_BY_ROW = {
    *(getattr(processors, f"{name}LogitsWarper") for name in _WARPERS),
    *(
        getattr(processors, f"{name}LogitsProcessor")
        for name in (
            "MinLength", "MinNewTokensLength", "RepetitionPenalty", "NoRepeatNGram", "SequenceBias", "NoBadWords",
            "ForcedBOSToken", "ForcedEOSToken", "InfNanRemove", "SuppressTokens", "SuppressTokensAtBegin",
        )
    ),
    processors.ExponentialDecayLengthPenalty,
    processors.LogitNormalization,
    criteria.MaxLengthCriteria,
    criteria.MaxTimeCriteria,
    criteria.EosTokenCriteria,
    criteria.StopStringCriteria,
}  # fmt: skip
_UNDERSTOOD = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}


def _for_row(processor: Any, index: int) -> Any:
    """The repetition penalty knows each row's padding."""
    if type(processor) is processors.RepetitionPenaltyLogitsProcessor and torch.is_tensor(
        processor.prompt_ignore_length
    ):
        return type(processor)(processor.penalty, int(processor.prompt_ignore_length[index]))
    return processor


class _Row(Sampler):
    """Picks one row's tokens with the caller's processors, and asks the caller's criteria, as transformers does."""

    def __init__(self, call: "GenerateCall", index: int, ids: Tensor, prompt: list[int]) -> None:
        config = call.config
        temperature = min(config.temperature or 1, 2) if config.do_sample else 0
        super().__init__(SamplingParams(temperature=temperature), prompt, call.vocab_size)
        self.stateless = not (config.do_sample or call.processors or call.keeps_scores or call.keeps_logits)
        self.noise_is_known = False
        self.scores: tuple[Tensor, ...] = ()
        self.logits: tuple[Tensor, ...] = ()
        self._call, self._ids = call, ids[None]
        self._processors = processors.LogitsProcessorList(_for_row(one, index) for one in call.processors)

    def pick(self, logits: Floats | int) -> int:
        call = self._call
        if isinstance(logits, int):
            token = logits
        else:
            raw = torch.tensor(logits[None], device=self._ids.device)
            scores = self._processors(self._ids, raw)
            self.scores += (scores,) * call.keeps_scores
            self.logits += (raw,) * call.keeps_logits
            token = int(torch.multinomial(scores.softmax(-1), 1) if call.config.do_sample else scores.argmax())
        if call.criteria or not self.stateless:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], 1)
        return token

    def stops_at(self, token: int) -> bool:
        call = self._call
        stops = bool(call.criteria) and bool(call.criteria(self._ids, self.scores if call.keeps_scores else None))
        call.stream()
        return stops or token in call.end_ids


class GenerateCall:
    def __init__(
        self,
        backend: TorchBackend[Any],
        ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        config: Any,
        streamer: Any,
        inputs: Mapping[str, Any],
    ) -> None:
        """Raises an UnsupportedError, before it has changed anything, if speculation cannot serve the call."""
        self.config, self.processors, self._backend, self._ids, self._streamer = (
            config,
            logits_processor,
            backend,
            ids,
            streamer,
        )
        self.keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        self.keeps_logits = bool(config.return_dict_in_generate and config.output_logits)
        self.vocab_size, self._cache = backend.vocab_size, inputs.get("cache")
        self._fills_cache = self._cache is not None and (
            config.return_dict_in_generate or getattr(self._cache, "_is_user_defined", False)
        )
        self._check(stopping_criteria, inputs)
        # The two usual criteria are the engine's own, which spares a GPU a wait at every token.
        usual = (criteria.EosTokenCriteria, criteria.MaxLengthCriteria)
        self.criteria = criteria.StoppingCriteriaList(one for one in stopping_criteria if type(one) not in usual)
        self.end_ids = {
            token for one in stopping_criteria if type(one) is usual[0] for token in one.eos_token_id.flatten().tolist()
        }
        length = min(one.max_length for one in stopping_criteria if isinstance(one, usual[1]))
        self._streamed = 0
        self._rows: list[_Row] = []
        self._requests: list[Request] = []
        self._caches: dict[int, Any] = {}
        for index, (row, padding) in enumerate(zip(ids, self._paddings(inputs), strict=True)):
            prompt, room = row[padding:].tolist(), max(1, length - len(row))
            if len(prompt) + room > backend.max_context:
                raise UnsupportedError(f"the text may grow past the model's context of {backend.max_context} tokens")
            if not 0 <= min(prompt) <= max(prompt) < backend.vocab_size:
                raise UnsupportedError("a token is outside the model's vocabulary")
            self._rows.append(_Row(self, index, row, prompt))
            request = Request(
                prompt,
                self._rows[-1],
                max_context=backend.max_context,
                max_tokens=room,
                stops_at=self._rows[-1].stops_at,
                cohort=id(self),
                takes_cache=partial(self._caches.__setitem__, index) if self._fills_cache else None,
            )
            self._requests.append(request)

    def _check(self, stopping_criteria: Any, inputs: Mapping[str, Any]) -> None:
        config, cache = self.config, self._cache
        if config.output_attentions or config.output_hidden_states:
            raise UnsupportedError("attentions or hidden states are asked for")
        if unknown := sorted(name for name, value in inputs.items() if value is not None and name not in _UNDERSTOOD):
            raise UnsupportedError(f"it was given {unknown[0]}")
        if cache is not None and (type(cache) is not DynamicCache or cache.offloading or cache.get_seq_length()):
            raise UnsupportedError("it was given a cache that is not an empty DynamicCache")
        if len(self._ids) > 1:
            if other := [type(one) for one in (*self.processors, *stopping_criteria) if type(one) not in _ROW_BY_ROW]:
                raise UnsupportedError(f"{other[0].__name__} may need all the rows of a batch at one length")
            kinds = set(map(type, stopping_criteria))
            if criteria.EosTokenCriteria not in kinds and kinds != {criteria.MaxLengthCriteria}:
                raise UnsupportedError("without an end token, the rows of a batch cannot end one by one")

    def _paddings(self, inputs: Mapping[str, Any]) -> list[int]:
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        real = torch.ones_like(self._ids, dtype=torch.bool) if mask is None else mask.bool()
        if real.shape != self._ids.shape or not real[:, -1].all() or (real[:, :-1] & ~real[:, 1:]).any():
            raise UnsupportedError("its padding is not all on the left")
        if positions is not None and (positions.dim() != 2 or ((positions != real.cumsum(1) - 1) & real).any()):
            raise UnsupportedError("it was given position_ids of its own")
        return (~real).sum(1).tolist()

    def run(self, runner: Runner) -> Any:
        for _ in runner.events(list(map(Job, self._requests))):
            pass
        self.stream()
        if self._streamer:
            self._streamer.end()
        columns = [self._column(index) for index in range(max(len(request.answer) for request in self._requests))]
        sequences = torch.cat([self._ids, self._ids.new_tensor(columns).T], 1)
        if self._fills_cache:
            self._fill_cache(sequences.shape[1] - 1)
        if not self.config.return_dict_in_generate:
            return sequences
        scores = _by_position([row.scores for row in self._rows]) if self.keeps_scores else None
        logits = _by_position([row.logits for row in self._rows]) if self.keeps_logits else None
        return GenerateDecoderOnlyOutput(sequences=sequences, scores=scores, logits=logits, cache=self._cache)

    def stream(self) -> None:
        """Hands the streamer each position that every row has reached, or ended before."""
        while self._streamer:
            reached = [len(request.tokens) - request.prompt_length > self._streamed for request in self._requests]
            if not any(reached) or not all(
                there or request.finish_reason for there, request in zip(reached, self._requests, strict=True)
            ):
                return
            self._streamer.put(torch.tensor(self._column(self._streamed)))
            self._streamed += 1

    def _column(self, index: int) -> list[int]:
        places = [(request.tokens, request.prompt_length + index) for request in self._requests]
        return [tokens[at] if at < len(tokens) else int(self.config._pad_token_tensor) for tokens, at in places]

    def _fill_cache(self, length: int) -> None:
        """Puts the keys and values where transformers would have, so that the caller can go on from them."""
        assert self._cache is not None
        rows = [self._backend.keys_and_values(self._caches.pop(index)) for index in range(len(self._rows))]
        paddings = [self._ids.shape[1] - request.prompt_length for request in self._requests]
        for layer, pairs in enumerate(zip(*rows, strict=True)):
            keys, values = (
                torch.stack([
                    torch.nn.functional.pad(part, (0, 0, padding, length - padding - part.shape[1]))
                    for part, padding in zip(parts, paddings, strict=True)
                ])
                for parts in zip(*pairs, strict=True)
            )  # fmt: skip
            self._cache.update(keys, values, layer)


def _by_position(rows: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """A row that has ended gets zeros."""
    positions = range(max(map(len, rows)))
    return tuple(
        torch.cat([row[at] if at < len(row) else torch.zeros_like(row[0]) for row in rows]) for at in positions
    )
