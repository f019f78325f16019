"""From a request's fields to the engine's jobs, one for each choice."""

from functools import cached_property

from forerun.errors import InputError
from forerun.job import Encoded, Job
from forerun.runtime.model import Model
from forerun.server import tools
from forerun.server.call import Call
from forerun.server.fields import Body, ChatBody
from forerun.server.grammar import Grammar, Vocabulary, json_rule
from forerun.server.refusal import ApiError

_SAMPLING = {"temperature", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}


class JobMaker:
    """Safe on any thread. Rendering, tokenizing and compiling a grammar are kept off the engine's."""

    def __init__(self, model: Model, context: int) -> None:
        self._model, self._context = model, context

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model)

    def jobs(self, call: Call) -> list[Job]:
        body, tokenizer = call.body, self._model.tokenizer
        prompts = self._prompts(body)
        for prompt in prompts:
            self._check_length(prompt, "prompt")
        prediction = Encoded(tokenizer.encode(body.prediction.content)) if body.prediction else None
        if prediction:
            self._check_length(prediction, "prediction")
        lark = self._lark(body)
        if lark and body.ignore_eos:
            raise InputError("ignore_eos does not go with a schema or tools, whose answers must end")
        start = self.vocabulary.compile(lark) if lark else None
        seed = call.spare_seed if body.seed is None else body.seed
        jobs = [
            Job(
                self._model,
                prompt,
                max_tokens=body.max_tokens,
                stop=body.stop,
                stop_token_ids=body.stop_token_ids,
                ignore_end=body.ignore_eos,
                prediction=prediction,
                constraint=Grammar(self.vocabulary, start) if start else None,
                max_context=self._context,
                seed=(seed + index) % 2**64 if index else seed,
                top_p=body.top_p or 1e-9,  # OpenAI takes 0 for the likeliest token alone
                logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
                logprobs=body.top_logprobs_count,
                **body.model_dump(include=_SAMPLING),
            )
            for prompt in prompts
            for index in range(body.n)
        ]
        for job in jobs:
            job.request.owner, job.request.drafts = call.owner, body.draft
        return jobs

    def _prompts(self, body: Body) -> list[Encoded]:
        tokenizer = self._model.tokenizer
        if isinstance(body, ChatBody):
            return [Encoded(tokenizer.encode(tools.render(tokenizer.template, body)), raw=False)]
        return [
            Encoded(tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt) for prompt in body.prompt
        ]

    def _check_length(self, text: Encoded, name: str) -> None:
        if len(text.tokens) >= self._context:
            cause = (
                "the model's context" if self._context == self._model.backend.max_context else "the server's --cache-gb"
            )
            message = f"the {name} has {len(text.tokens)} tokens, and {cause} holds {self._context} with the answer"
            raise ApiError(400, message, code="context_length_exceeded")

    def _lark(self, body: Body) -> str | None:
        if isinstance(body, ChatBody) and body.functions:
            return tools.grammar(body, self.vocabulary.tags)
        schema = body.response_format.definition
        return None if schema is None else f"start: {json_rule(schema)}"
