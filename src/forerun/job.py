"""One prompt and its options, as a request for the engine and the text that comes of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.core.request import FinishReason, Request, Stats
from forerun.core.sampling import Constraint, Logprobs, Sampler, Sampling
from forerun.errors import ForerunError, InputError, check_integer
from forerun.runtime.model import Model
from forerun.text.answer import AnswerText, stop_strings
from forerun.text.tokenizer import Prompt

Stop = str | Sequence[str] | None


@dataclass(frozen=True)
class Output:
    text: str
    token_ids: list[int]  # up to the one that ended the answer, which the text leaves out
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[Logprobs] | None


@dataclass(frozen=True)
class Encoded:
    """A text that has been tokenized already."""

    tokens: list[int]
    raw: bool = True  # whether an answer would continue it, and not reply to it


class Job:
    def __init__(
        self,
        model: Model,
        prompt: Prompt | Encoded,
        *,
        max_tokens: int | None,
        stop: Stop = None,
        stop_token_ids: Collection[int] | None = None,
        prediction: str | Encoded | None = None,
        constraint: Constraint | None = None,
        max_context: int | None = None,
        ignore_end: bool = False,
        **sampling: Any,
    ) -> None:
        tokenizer, backend = model.tokenizer, model.backend
        if not isinstance(prediction, str | Encoded | None):
            raise InputError(f"prediction must be a string, not {type(prediction).__name__}")
        if not isinstance(stop_token_ids, Collection | None):
            raise InputError("stop_token_ids must be a list of token ids")
        for token in stop_token_ids or ():
            check_integer("a stop token id", token, 0, backend.vocab_size - 1)
        stops = stop_strings(stop)
        if not isinstance(prompt, Encoded):
            prompt = Encoded(tokenizer.encode_prompt(prompt), isinstance(prompt, str))
        if isinstance(prediction, str):
            prediction = Encoded(tokenizer.encode(prediction))
        self.request = Request(
            prompt.tokens,
            Sampler(Sampling(**sampling), prompt.tokens, backend.vocab_size, constraint),
            vocab_size=backend.vocab_size,
            max_context=max_context or backend.max_context,
            max_tokens=max_tokens,
            stop_ids={*(() if ignore_end else model.end_ids), *(stop_token_ids or ()), *tokenizer.special_ids(stops)},
            stops_at=lambda token: text.push(token),
            prediction=prediction.tokens if prediction else (),
        )
        # Made last, as it decodes tokens that the request has checked.
        self.text = text = AnswerText(tokenizer, stops, follows=prompt.tokens if prompt.raw else ())

    def output(self) -> Output:
        request = self.request
        if request.finish_reason not in ("stop", "length"):
            raise ForerunError("the answer was abandoned, because a step that it shared with another was interrupted")
        self.text.finish()
        logprobs = None if request.sampler.options.logprobs is None else request.logprobs
        reason: FinishReason = "stop" if self.text.stopped else request.finish_reason
        return Output("".join(self.text.pieces), request.answer, reason, request.stats, logprobs)
