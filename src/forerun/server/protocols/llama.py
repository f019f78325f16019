"""llama-server's own routes: /completion, /infill, /tokenize, /detokenize and /apply-template."""

from collections.abc import Sequence
from functools import partial

from pydantic import AliasChoices, Field

from forerun.chat import request as chat
from forerun.chat.events import Finished, Token
from forerun.chat.request import MAX_CHOICES
from forerun.config import MAX_CANDIDATES
from forerun.errors import check_integer
from forerun.server.call import Call, Chunk, Generate, Inspect, Json, Parsed, Reply, ReplyContext
from forerun.server.protocols.chat_request import RawPrompts, parse_chat, raw_prompt
from forerun.server.protocols.fields import Fields, Items
from forerun.server.protocols.figures import logprob_entries, timings
from forerun.server.protocols.options import Constraints, Options
from forerun.text.core import decode_all

_NO_PROMPT = chat.GenerationRequest(prompts=[])


class _Reply(Reply):
    def __init__(self, with_tokens: bool, context: ReplyContext) -> None:
        self._with_tokens, self._context = with_tokens, context

    def chunks(self, events: Sequence[Token | Finished]) -> list[Chunk]:
        return [
            Chunk(one.choice, self._part(one.choice, [one]) if isinstance(one, Token) else self._end(one, []))
            for one in events
        ]

    def whole(self, events: Sequence[Token | Finished]) -> Json | list[Json]:
        tokens: list[list[Token]] = [[] for _ in self._context.prompts]
        for event in events:
            if isinstance(event, Token):
                tokens[event.choice].append(event)
        ends = sorted((event for event in events if isinstance(event, Finished)), key=lambda end: end.choice)
        hidden: Json = {} if self._with_tokens else {"tokens": []}
        replies = [self._end(end, tokens[end.choice]) | hidden for end in ends]
        return replies if len(replies) > 1 else replies[0]

    def _part(self, choice: int, tokens: list[Token]) -> Json:
        part = {"index": choice, "content": "".join(token.text for token in tokens), "stop": False}
        scores = logprob_entries(tokens, self._context, with_ids=True)
        return (
            part | {"tokens": [token.id for token in tokens]} | ({"completion_probabilities": scores} if scores else {})
        )

    def _end(self, end: Finished, tokens: list[Token]) -> Json:
        output = end.output
        return self._part(end.choice, tokens) | {
            "stop": True,
            "model": self._context.model,
            "stop_type": "word" if end.stop_string else "limit" if output.finish_reason == "length" else "eos",
            "stopping_word": end.stop_string or "",
            "has_new_line": "\n" in output.text,
            "truncated": False,
            "tokens_predicted": len(end.sources),
            "tokens_evaluated": output.stats.prompt_tokens,
            "tokens_cached": output.stats.cached_tokens,
            "timings": timings([end]),
        }


class _Body(Options, Constraints):
    harmless = frozenset(["model"])
    stream: bool = False
    n_probs: int = Field(0, ge=0, le=MAX_CANDIDATES)
    return_tokens: bool = False

    def parsed(self, call: Call, prompts: Sequence[chat.Prompt]) -> Parsed:
        if (temperature := vars(self)["temperature"]) and temperature < 0:  # which is greedy there
            vars(self)["temperature"] = 0
        request = self.request(call, prompts, self.n_probs or None, **self.constraints())
        return Parsed(request, Generate(self.stream, partial(_Reply, self.return_tokens)), self.unused())


class _CompletionBody(_Body):
    prompt: RawPrompts = Field(max_length=MAX_CHOICES)


class _File(Fields):
    filename: str = "file"
    text: str


class _InfillBody(_Body):
    input_prefix: str
    input_suffix: str
    input_extra: Items[_File] = []
    prompt: str = ""  # the start of the line


class _TokenizeBody(Fields):
    """vLLM's names do as well."""

    harmless = frozenset(["model"])
    content: str = Field("", validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False

    def reply(self, context: ReplyContext) -> Json:
        tokens = context.tokenizer.encode(
            self.content, add_special_tokens=self.add_special, aliased=not self.parse_special
        )
        if not self.with_pieces:
            return {"tokens": tokens, "count": len(tokens)}
        pieces = {token: {"id": token, "piece": _piece(context.bytes_of(token))} for token in set(tokens)}
        return {"tokens": [pieces[token] for token in tokens], "count": len(tokens)}


class _DetokenizeBody(Fields):
    harmless = frozenset(["model"])
    tokens: Items[int] = []

    def reply(self, context: ReplyContext) -> Json:
        core = context.tokenizer.core
        for extreme in min, max:
            check_integer("a token", extreme(self.tokens, default=0), 0, core.get_vocab_size() - 1)
        text = decode_all(core, self.tokens)
        return {"content": text, "prompt": text}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _rendered(context: ReplyContext) -> Json:
    return {"prompt": context.prompt_text(0)}


def parse_completion(call: Call) -> Parsed:
    body = _CompletionBody.parse(call.body)
    return body.parsed(call, list(map(raw_prompt, body.prompt)))


def parse_infill(call: Call) -> Parsed:
    body = _InfillBody.parse(call.body)
    files = [(file.filename, file.text) for file in body.input_extra]
    return body.parsed(call, [chat.Infill(body.input_prefix + body.prompt, body.input_suffix, files)])


def parse_tokenize(call: Call) -> Parsed:
    body = _TokenizeBody.parse(call.body)
    return Parsed(_NO_PROMPT, Inspect(body.reply), body.unused())


def parse_detokenize(call: Call) -> Parsed:
    body = _DetokenizeBody.parse(call.body)
    return Parsed(_NO_PROMPT, Inspect(body.reply), body.unused())


def parse_apply_template(call: Call) -> Parsed:
    return parse_chat(call)._replace(plan=Inspect(_rendered))
