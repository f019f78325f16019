"""One choice of a request, on its way through the runner: the engine's request, and the events that come of it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial

from forerun.chat.answer_form import AnswerForm
from forerun.chat.events import Aborted, Event, Finished, Output, Progress, Token
from forerun.chat.render import ChatText, RenderedPrompt, RenderedRequest
from forerun.chat.request import GenerationRequest, Spliced
from forerun.chat.scanner import Aside, Scanner
from forerun.chat.thinking import ThoughtBudget
from forerun.config import AnswerTokens, GenerationConfig
from forerun.core.request import FinishReason, Request, check_prompt
from forerun.core.sampling import Constraint, Logprobs
from forerun.core.tree import Source
from forerun.errors import ContextError, check_integer, naming_prompt
from forerun.runtime.model import Model
from forerun.text.answer import AnswerText

_CHARACTERS_PER_TOKEN = 16  # few texts have more


class Job:
    """Without a `text` it has no Token events, for a caller that reads the request's ids."""

    def __init__(
        self,
        request: Request,
        choice: int = 0,
        text: AnswerText | None = None,
        scanner: Scanner | None = None,
        reports_progress: bool = False,
    ) -> None:
        self.request, self.choice = request, choice
        self._text, self._scanner = text, scanner
        self._shown = 0  # tokens
        self._reported = 0 if reports_progress else request.prompt_length  # of the prompt's

    def aborted(self) -> Aborted:
        return Aborted(self.choice, self.request.error, self.request.stats, len(self.request.sources))

    def events(self) -> Iterator[Event]:
        """Those that the request's latest step has brought."""
        request, text = self.request, self._text
        if request.finish_reason == "cancelled":
            yield self.aborted()
            return
        if request.prefilled > self._reported:
            stats = request.stats
            progress = partial(Progress, self.choice, stats.prompt_tokens, stats.cached_tokens)
            yield from [progress(stats.cached_tokens, 0.0)] * (not self._reported)
            self._reported = request.prefilled
            yield progress(request.prefilled, stats.prefill_seconds)
        if text and request.finish_reason:
            text.finish()
        for place, piece in enumerate(text.pieces[self._shown :] if text else (), self._shown):
            self._shown += 1
            token, source = request.tokens[request.prompt_length + place], Source(request.sources[place])
            aside = self._scanner.asides[place] if self._scanner else Aside()
            logprobs = request.logprobs[place] if request.logprobs else None
            yield Token(self.choice, token, source, logprobs, piece, aside.thought, aside.calls)
        if request.finish_reason:
            yield self._finished(request.finish_reason)

    def _finished(self, reason: FinishReason) -> Finished:
        request, text, scanner = self.request, self._text, self._scanner
        pieces, rest, stop = (text.pieces, text.rest, text.stopped) if text else ([], "", None)
        asides = scanner.asides if scanner else [Aside()]
        output = Output(
            "".join(pieces) + rest,
            request.answer,
            "stop" if stop else reason,
            request.stats,
            None if request.sampler.options.logprobs is None else request.logprobs,
            "".join(aside.thought for aside in asides),
            _thought_tokens(scanner),
        )
        return Finished(
            self.choice,
            output,
            rest,
            request.sources,
            request.drafted_predictions,
            thought=asides[-1].thought,
            calls=asides[-1].calls,
            tool_calls=scanner.calls if scanner else (),
            cut_off=scanner.cut_off if scanner else "",
            stop_string=stop,
            prompt_logprobs=request.prompt_logprobs,
        )


def _thought_tokens(scanner: Scanner | None) -> int:
    return scanner.thought_tokens if scanner else 0


class JobMaker:
    """Safe on any thread, so that tokenizing and compiling a grammar keep off the engine's."""

    def __init__(self, model: Model, max_context: int | None = None, *, bounds_predictions: bool = False) -> None:
        self._model, self._bounds_predictions = model, bounds_predictions
        self._max_context = max_context or model.backend.max_context

    def jobs(self, request: GenerationRequest | RenderedRequest, tenant: Hashable = None) -> list[Job]:
        rendered = self._model.renderer.render(request) if isinstance(request, GenerationRequest) else request
        return self.cohort([rendered], tenant)

    def cohort(self, requests: Sequence[RenderedRequest], tenant: Hashable = None) -> list[Job]:
        """Their choices are numbered together, and end as nearly together as the budget can arrange."""
        model, vocab_size = self._model, self._model.backend.vocab_size
        special = model.tokenizer.special
        predicted, constraints, cohort, jobs = cache(self._prediction), cache(self._constraints), object(), list[Job]()
        shared_stop_ids = set[int]()  # or each prompt of a batch would keep a copy
        every = [
            (one, *own) for one in requests for own in zip(one.prompts, one.predictions, one.grammars, strict=True)
        ]
        for place, (request, prompt, prediction, grammar) in enumerate(every):
            config, stops = request.config, tuple(request.config.stop_strings)
            stop_ids = {*(() if config.ignore_eos else model.end_ids), *(config.stop_token_ids or ())}
            stop_ids |= {special.ids[stop] for stop in stops if stop in special.control}  # which never show as text
            stop_ids = shared_stop_ids = shared_stop_ids if stop_ids == shared_stop_ids else stop_ids
            form, respelled = (prompt.form, prompt.respellings) if isinstance(prompt, ChatText) else (None, "")
            respellings = [token for token in model.tokenizer.encode(respelled) if token < vocab_size]
            with naming_prompt(place, len(every)):
                check_integer("a stop token id", max(config.stop_token_ids or (), default=0), 0, vocab_size - 1)
                tokens, new_constraint = self._prompt(prompt), constraints(grammar)
                likely = predicted(prediction) if prediction else ()
            scores = list[Logprobs]() if request.scores_prompt else None
            for index in range(request.n):
                scanner = Scanner(form.read, form.markers, special) if form else None
                text = AnswerText(model.tokenizer, stops, () if form and form.opens_a_turn else tokens, scanner)
                constraint = new_constraint()
                if form and scanner:
                    constraint = self._budgeted(constraint, config, form, scanner, text)
                one = Request(
                    tokens,
                    model.sampler(config, tokens, constraint, seed_offset=index),
                    max_context=self._max_context,
                    max_tokens=0 if request.prompt_only else config.max_tokens,
                    stop_ids=stop_ids,
                    stops_at=text.push,
                    prediction=likely,
                    respellings=respellings,
                    uncounted=partial(_thought_tokens, scanner) if isinstance(config.max_tokens, AnswerTokens) else int,
                    prompt_logprobs=scores,
                    tenant=tenant,
                    cohort=cohort,
                    drafts=config.draft,
                )
                jobs.append(Job(one, len(jobs), text, scanner, request.reports_progress))
        return jobs

    def _budgeted(
        self, grammar: Constraint | None, config: GenerationConfig, form: AnswerForm, scanner: Scanner, text: AnswerText
    ) -> Constraint | None:
        if config.thinking_budget is None or not form.opens_a_turn:
            return grammar
        return ThoughtBudget(
            grammar,
            lambda: scanner.thinking and not text.in_character,
            config.thinking_budget,
            self._model.tokenizer.encode(form.forced_closing),
            self._model.backend.vocab_size,
        )

    def _prompt(self, prompt: RenderedPrompt) -> list[int]:
        if isinstance(prompt, Spliced):
            self._check_start("prompt", "".join(part for part in prompt.parts if isinstance(part, str)))
        elif not isinstance(prompt, list):
            self._check_start("prompt", *(prompt[:2] if isinstance(prompt, ChatText) else (prompt,)))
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
