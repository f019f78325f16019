"""One prompt and its options, as a request for the engine and the text that comes of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.core.request import FinishReason, Request, Stats
from forerun.core.sampling import Logprobs, Sampling
from forerun.errors import ForerunError, InputError, check_integer
from forerun.model import Model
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


class Job:
    def __init__(
        self,
        model: Model,
        prompt: Prompt,
        *,
        max_tokens: int | None,
        stop: Stop = None,
        stop_token_ids: Collection[int] | None = None,
        prediction: str | None = None,
        **sampling: Any,
    ) -> None:
        tokenizer, backend = model.tokenizer, model.backend
        if not isinstance(prediction, str | None):
            raise InputError(f"prediction must be a string, not {type(prediction).__name__}")
        if not isinstance(stop_token_ids, Collection | None):
            raise InputError("stop_token_ids must be a list of token ids")
        for token in stop_token_ids or ():
            check_integer("a stop token id", token, 0, backend.vocabulary - 1)
        stops, tokens = stop_strings(stop), tokenizer.encode_prompt(prompt)
        self.text = AnswerText(tokenizer, stops, follows=tokens if isinstance(prompt, str) else ())
        self.request = Request(
            tokens,
            Sampling(**sampling),
            vocabulary=backend.vocabulary,
            context=backend.context,
            max_tokens=max_tokens,
            stop_ids={*model.end_ids, *(stop_token_ids or ()), *tokenizer.special_ids(stops)},
            stops_at=self.text.push,
            prediction=tokenizer.encode(prediction) if prediction else (),
        )

    def output(self) -> Output:
        request = self.request
        if request.finish_reason not in ("stop", "length"):
            raise ForerunError("the answer was abandoned, because a step that it shared with another was interrupted")
        self.text.finish()
        logprobs = None if request.sampler.options.logprobs is None else request.logprobs
        reason: FinishReason = "stop" if self.text.stopped else request.finish_reason
        return Output("".join(self.text.pieces), request.answer, reason, request.stats, logprobs)
