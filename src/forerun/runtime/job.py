"""One choice of a request, on its way through the runner: the engine's request, and the events that come of it."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial

from forerun.chat.events import Aborted, Event, Finished, Output, Token
from forerun.chat.render import ChatText, RenderedPrompt, RenderedRequest
from forerun.chat.request import GenerationRequest
from forerun.chat.tools import ToolCallParser
from forerun.core.request import FinishReason, Request, check_prompt
from forerun.core.sampling import Constraint, Sampler
from forerun.core.tree import Source
from forerun.errors import ContextError, check_integer
from forerun.runtime.model import Model
from forerun.text.answer import AnswerText

_CHARACTERS_PER_TOKEN = 16  # few texts have more


class Job:
    """Without a `text` it has no Token events, for a caller that reads the request's ids."""

    def __init__(
        self, request: Request, choice: int = 0, text: AnswerText | None = None, parser: ToolCallParser | None = None
    ) -> None:
        self.request, self.choice = request, choice
        self._text, self._parser = text, parser
        self._shown = 0  # tokens

    def aborted(self) -> Aborted:
        return Aborted(self.choice, self.request.error, self.request.stats, len(self.request.sources))

    def events(self) -> Iterator[Event]:
        """Those that the request's latest step has brought."""
        request, text = self.request, self._text
        if request.finish_reason == "cancelled":
            yield self.aborted()
            return
        if text and request.finish_reason:
            text.finish()
        for place, piece in enumerate(text.pieces[self._shown :] if text else (), self._shown):
            self._shown += 1
            token, source = request.tokens[request.prompt_length + place], Source(request.sources[place])
            content, calls = self._parser.feed(piece) if self._parser else (piece, [])
            yield Token(
                self.choice, token, source, request.logprobs[place] if request.logprobs else None, content, calls
            )
        if request.finish_reason:
            reason: FinishReason = "stop" if text and text.stopped else request.finish_reason
            logprobs = None if request.sampler.options.logprobs is None else request.logprobs
            output = Output("".join(text.pieces) if text else "", request.answer, reason, request.stats, logprobs)
            rest = self._parser.finish() if self._parser else ""
            yield Finished(self.choice, output, rest, request.sources, request.drafted_predictions)


class JobMaker:
    """Safe on any thread, so that tokenizing and compiling a grammar keep off the engine's."""

    def __init__(self, model: Model, max_context: int | None = None, *, bounds_predictions: bool = False) -> None:
        self._model, self._bounds_predictions = model, bounds_predictions
        self._max_context = max_context or model.backend.max_context

    def jobs(self, request: GenerationRequest | RenderedRequest, tenant: Hashable = None) -> list[Job]:
        """They are one cohort."""
        model, vocab_size = self._model, self._model.backend.vocab_size
        request = model.renderer.render(request) if isinstance(request, GenerationRequest) else request
        config = request.config
        check_integer("a stop token id", max(config.stop_token_ids or (), default=0), 0, vocab_size - 1)
        special, stops, on_device = model.tokenizer.special, tuple(config.stop_strings), model.backend.samples_on_device
        stop_ids = {*(() if config.ignore_eos else model.end_ids), *(config.stop_token_ids or ())}
        stop_ids |= {special.ids[stop] for stop in stops if stop in special.control}  # which never show as text
        prompts, predicted = list(map(self._prompt, request.prompts)), cache(self._prediction)
        new_constraint, cohort, jobs = self._constraints(request.grammar), object(), list[Job]()
        for tokens, prompt, prediction in zip(prompts, request.prompts, request.predictions, strict=True):
            for index in range(request.n):
                text = AnswerText(model.tokenizer, stops, follows=() if isinstance(prompt, ChatText) else tokens)
                one = Request(
                    tokens,
                    Sampler(config, tokens, vocab_size, new_constraint(), seed_offset=index, on_device=on_device),
                    max_context=self._max_context,
                    max_tokens=config.max_tokens,
                    stop_ids=stop_ids,
                    stops_at=text.push,
                    prediction=predicted(prediction) if prediction else (),
                    tenant=tenant,
                    cohort=cohort,
                    drafts=config.draft,
                )
                jobs.append(Job(one, len(jobs), text, ToolCallParser() if request.calls_tools else None))
        return jobs

    def _prompt(self, prompt: RenderedPrompt) -> list[int]:
        if not isinstance(prompt, list):
            self._check_start("prompt", *(prompt if isinstance(prompt, ChatText) else (prompt,)))
        tokens = self._model.tokenize(prompt)
        check_prompt(tokens, self._max_context)
        return self._within_vocabulary("prompt", tokens)

    def _prediction(self, text: str) -> list[int]:
        if self._bounds_predictions:
            self._check_start("prediction", text)
        tokens = self._model.tokenizer.encode(text)
        if self._bounds_predictions and len(tokens) >= self._max_context:
            raise ContextError("prediction", str(len(tokens)), self._max_context)
        return self._within_vocabulary("prediction", tokens)

    def _check_start(self, name: str, text: str, aliased: bool = False) -> None:
        """Refuses a text that is far too long without the seconds that tokenizing all of it would take."""
        start = text[: _CHARACTERS_PER_TOKEN * max(self._max_context, 1024)]
        if len(start) < len(text) and len(self._model.tokenizer.encode(start, aliased=aliased)) > 2 * self._max_context:
            raise ContextError(name, f"over {2 * self._max_context}", self._max_context)

    def _within_vocabulary(self, name: str, tokens: list[int]) -> list[int]:
        for extreme in min, max:
            check_integer(f"a token of the {name}", extreme(tokens, default=0), 0, self._model.backend.vocab_size - 1)
        return tokens

    def _constraints(self, lark: str | None) -> Callable[[], Constraint | None]:
        if lark is None:
            return lambda: None
        from forerun.chat.grammar import Grammar  # slow to import

        return partial(Grammar, self._model.vocabulary, self._model.vocabulary.compile(lark))
