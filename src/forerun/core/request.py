"""One prompt on its way to an answer."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from forerun.core.sampling import Floats, Logprobs, Sampler, Sampling, logprobs_of
from forerun.errors import InputError, check_integer

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(slots=True)
class Stats:
    """`steps` and `decode_seconds` cover everything after the prompt's pass, drafting included."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt's, those that an earlier request had computed
    decoded_tokens: int = 0  # all but the first, which the prompt's pass yields
    drafted_tokens: int = 0
    steps: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    model_seconds: float = 0.0  # the part of decode_seconds spent in the model's passes

    @property
    def tokens_per_step(self) -> float:
        return self.decoded_tokens / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0


def check_prompt(prompt: Sequence[int], max_context: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= max_context:
        raise InputError(
            f"the prompt has {len(prompt)} tokens, which leaves no room in the model's context of {max_context}"
        )


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling | Sampler,
        *,
        vocab_size: int,
        max_context: int,
        max_tokens: int | None = None,
        stop_ids: Collection[int] = (),
        stops_at: Callable[[int], bool] | None = None,
        prediction: Sequence[int] = (),
    ) -> None:
        """`stops_at` sees every new token but a stop id, and may end the answer there."""
        check_prompt(prompt, max_context)
        if max_tokens is not None:
            check_integer("max_tokens", max_tokens, 1)
        for name, ids in ("a token of the prompt", prompt), ("a token of the prediction", prediction):
            for extreme in min, max:
                check_integer(name, extreme(ids, default=0), 0, vocab_size - 1)
        self.tokens = list(prompt)  # the prompt, then the answer
        self.prompt_length = len(prompt)
        self.prediction = list(prediction)
        self.sampler = sampling if isinstance(sampling, Sampler) else Sampler(sampling, prompt, vocab_size)
        self.cohort = object()  # shared by requests whose caller waits for all of them
        self.owner: Hashable = None  # requests reuse each other's caches only if they have the same
        self.drafts = True  # False keeps it from a server's drafters
        self.drafted_predictions = 0  # guesses that came from `prediction`
        self.error: BaseException | None = None  # that ended it
        self.sources: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.finish_reason: FinishReason | None = None
        self.stats = Stats(prompt_tokens=len(prompt))
        self._end = max_context if max_tokens is None else min(max_context, len(prompt) + max_tokens)
        self._stop_ids = stop_ids
        self._stops_at = stops_at

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def room(self) -> int:
        """How many more tokens the answer may take."""
        return self._end - len(self.tokens)

    def cancel(self) -> None:
        """Ends the request, unless it has ended. The engine's next sweep frees its cache."""
        self.finish_reason = self.finish_reason or "cancelled"

    def advance(self, logits: Floats | int) -> int:
        """Decides the next token, from the logits that follow the last one."""
        token = self.sampler.pick(logits)
        self.tokens.append(token)
        if (count := self.sampler.options.logprobs) is not None:
            assert not isinstance(logits, int)
            self.logprobs.append(logprobs_of(logits, token, count))
        if token in self._stop_ids or (self._stops_at and self._stops_at(token)):
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"
        return token


def promised_tokens(requests: Iterable[Request]) -> int:
    """How many tokens their caches will hold if every answer takes all its room."""
    return sum(len(request.tokens) + request.room for request in requests)
