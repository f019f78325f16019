"""One prompt on its way to an answer."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from forerun.core.sampling import Floats, Logprobs, Sampler, logprobs_of
from forerun.core.tree import Source, Tree
from forerun.errors import ContextError, InputError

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
    drafters: tuple[str, ...] = ()  # what could draft for it, such as "table", "copying" and "sprig heads"

    @property
    def tokens_per_step(self) -> float:
        return self.decoded_tokens / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0


def named_drafters(stats: Stats) -> str:
    """For the end of a line that tells an answer's speed."""
    return f"; drafters: {', '.join(stats.drafters)}" if stats.drafters else ""


def check_prompt(prompt: Sequence[int], max_context: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty")
    if len(prompt) >= max_context:
        raise ContextError("prompt", str(len(prompt)), max_context)


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        *,
        max_context: int,
        max_tokens: int | None = None,
        stop_ids: Collection[int] = (),
        stops_at: Callable[[int], bool] | None = None,
        prediction: Sequence[int] = (),
        respellings: Sequence[int] = (),
        uncounted: Callable[[], int] = int,
        prompt_logprobs: list[Logprobs] | None = None,
        tenant: Hashable = None,
        cohort: Hashable = None,
        drafts: bool = True,
        takes_cache: Callable[[Any], object] | None = None,
    ) -> None:
        """`stops_at` sees every new token but a stop id, and may end the answer there. `uncounted` tells how many of
        the answer's tokens `max_tokens` leaves out. `prompt_logprobs` is filled with the prompt's scores; requests
        with one prompt may share the list, and so that work.

        Only requests of one `tenant` share caches and a drafter. Those of one `cohort` have a caller that waits for
        all of them, so they are steered to end together. `takes_cache` gets the KV cache of a finished answer.
        """
        check_prompt(prompt, max_context)
        self.tokens = list(prompt)  # the prompt, then the answer
        self.prompt_length = len(prompt)
        self.sampler, self.prediction, self.tenant, self.drafts = sampler, prediction, tenant, drafts
        self.respellings = respellings  # texts to copy from, beside the prompt
        self.cohort = object() if cohort is None else cohort
        self.prefilled = 0  # of the prompt's tokens
        self.drafted_predictions = 0  # draft tokens that came from `prediction`
        self.error: BaseException | None = None  # that ended it
        self.sources: list[int] = []  # of the answer's tokens
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs = [] if prompt_logprobs is None else prompt_logprobs  # from its second token on
        self._scores_prompt = prompt_logprobs is not None
        self.finish_reason: FinishReason | None = None
        self.stats = Stats(prompt_tokens=len(prompt))
        self._max_context, self._uncounted = max_context, uncounted
        self._end = max_context if max_tokens is None else len(prompt) + max_tokens
        self.stop_ids, self._stops_at, self._takes_cache = stop_ids, stops_at, takes_cache

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def room(self) -> int:
        """How many more tokens the answer may take."""
        return min(self._end + self._uncounted(), self._max_context) - len(self.tokens)

    @property
    def owes_scores(self) -> bool:
        """Whether logits are wanted within its prompt, so that a cache can stand only for the part that is scored."""
        return self._scores_prompt and len(self.prompt_logprobs) < self.prompt_length - 1

    def score_prompt(self, start: int, rows: Iterable[Floats | int]) -> None:
        """Takes the logits of the prompt's positions from `start` on."""
        for place, logits in enumerate(rows, start):
            if self.owes_scores and place == len(self.prompt_logprobs):
                assert not isinstance(logits, int)
                count = self.sampler.options.logprobs or 0
                self.prompt_logprobs.append(logprobs_of(logits, self.tokens[place + 1], count))

    def ready(self) -> bool:
        """Whether its next token can be picked now. A slow grammar makes its own request wait, and no other."""
        return not self.sampler.constraint or self.sampler.constraint.ready()

    def advance(self, logits: Floats | int) -> int:
        """Decides the next token, from the logits that follow the last one."""
        token = self.sampler.pick(logits)
        self.tokens.append(token)
        if (count := self.sampler.options.logprobs) is not None:
            assert not isinstance(logits, int)
            self.logprobs.append(logprobs_of(logits, token, count))
        if token in self.stop_ids or (self._stops_at and self._stops_at(token)):
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"
        return token

    def cancel(self) -> None:
        self.finish_reason = self.finish_reason or "cancelled"

    def fail(self, error: BaseException) -> None:
        self.error, self.finish_reason = error, "cancelled"

    def release(self, cache: Any) -> None:
        """It leaves the batch, for good or because it is preempted."""
        self.sampler.release(finished=bool(self.finish_reason))
        if self._takes_cache and self.finish_reason in ("stop", "length"):
            self._takes_cache(cache)

    def count_cached(self, tokens: int) -> None:
        if not self.sources:
            self.stats.cached_tokens = tokens

    def count_prefill(self, tokens: int, seconds: float) -> None:
        self.prefilled = min(max(self.prefilled, tokens), self.prompt_length)
        self.stats.prefill_seconds += seconds

    def count_step(self, tree: Tree, seconds: float, model_seconds: float) -> None:
        stats = self.stats
        stats.steps += 1
        stats.decoded_tokens = len(self.sources) - 1
        stats.drafted_tokens += len(tree) - 1
        stats.decode_seconds += seconds
        stats.model_seconds += model_seconds
        self.drafted_predictions += tree.sources.count(Source.PREDICTED)
