"""From a call's bytes to its rendered prompts: the work that a worker process can do."""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from forerun.chat.grammar import Vocabulary
from forerun.chat.render import ChatText, RenderedRequest, Renderer, tokens_of, with_grammars_tried
from forerun.chat.request import ChatRequest, Infill, Message, Spliced
from forerun.chat.truncation import cuts, from_cut
from forerun.config import GenerationConfig
from forerun.core.request import Stats
from forerun.errors import ContextError
from forerun.server.call import Call, Generate, Inspect, Json, Parsed, ReplyContext
from forerun.text.tokenizer import MAX_CHARACTERS, Tokenizer

_OPENING = 256  # characters or tokens of a raw prompt that stand for its conversation


class Prepared(NamedTuple):
    request: RenderedRequest
    plan: Generate | Inspect
    unused: Sequence[str]
    may_cut: bool = False  # its client allows that, and no cut has been chosen yet
    truncated: Json = {}  # noqa: RUF012 (as in a ReplyContext)


class TooLongError(Exception):
    """A cut must be chosen first."""


def prepare_small(call: Call, renderer: Renderer) -> Prepared | None:
    """None if it has a grammar, which must first be tried where a crash does no harm."""
    parsed, truncated = _parsed(call)
    if parsed.request.constrained and isinstance(parsed.plan, Generate):
        return None
    return _rendered(parsed, renderer)._replace(truncated=truncated)


def _parsed(call: Call) -> tuple[Parsed, Json]:
    parsed = call.parsed()
    if not call.cut:
        return parsed._replace(truncates=parsed.truncates and call.cut is None), {}
    [whole] = parsed.request.prompts
    assert isinstance(whole, ChatRequest)
    rest = from_cut(whole, call.cut)
    counts = {"messages": len(whole.messages) - len(rest.messages), "tokens": len(whole.after) - len(rest.after)}
    truncated = {f"truncated_{unit}": count for unit, count in counts.items() if count}
    return parsed._replace(request=replace(parsed.request, prompts=[rest]), truncates=False), truncated


class Context(NamedTuple):
    """Enough to refuse thousands of messages without rendering them, which takes some templates minutes."""

    tokens: int
    exchange_tokens: int = 2  # the fewest that a question and its answer take

    def check(self, messages: Sequence[Message]) -> None:
        roles = [message["role"] for message in messages if message["content"].strip()]
        exchanges = sum(pair == ("user", "assistant") for pair in pairwise(roles))
        if (least := len(roles) + exchanges * (self.exchange_tokens - 2)) >= self.tokens:
            raise ContextError("prompt", f"at least {least}", self.tokens)


@contextmanager
def cutting(may_cut: bool) -> Iterator[None]:
    try:
        yield
    except ContextError:
        if may_cut:
            raise TooLongError from None
        raise


def longest_prompt(context: int, config: GenerationConfig) -> int:
    """Of a conversation that may be cut, so that its answer has room."""
    return context - 1 - min(config.max_tokens or context, context // 8)


def chosen_cut(call: Call, renderer: Renderer, tokenizer: Tokenizer, context: Context) -> int:
    """The first after which the prompt is short enough, or else the last."""
    request = call.parsed().request
    [chat] = request.prompts
    assert isinstance(chat, ChatRequest)

    def fits(cut: int) -> bool:
        rest = from_cut(chat, cut)
        if sum(len(message["content"]) for message in rest.messages) > min(16 * context.tokens, MAX_CHARACTERS // 2):
            return False
        with suppress(ContextError):
            context.check(rest.messages)
            rendered = renderer.render(replace(request, prompts=[rest]), with_grammars=False)
            return len(tokens_of(rendered.prompts[0], tokenizer)) <= longest_prompt(context.tokens, rendered.config)
        return False

    places = cuts(chat, context.tokens)
    return places[bisect_left(places, True, hi=len(places) - 1, key=fits)]


def prepare(call: Call, renderer: Renderer, context: Context | None = None) -> Prepared:
    parsed, truncated = _parsed(call)
    for prompt in parsed.request.prompts:
        if context and isinstance(prompt, ChatRequest):
            with cutting(parsed.truncates):
                context.check(prompt.messages)
    prepared = _rendered(parsed, renderer)._replace(truncated=truncated)
    return prepared._replace(request=with_grammars_tried(prepared.request))


def _rendered(parsed: Parsed, renderer: Renderer) -> Prepared:
    request = renderer.render(parsed.request, with_grammars=isinstance(parsed.plan, Generate))
    return Prepared(request, parsed.plan, list(dict.fromkeys([*parsed.unused, *request.unused])), parsed.truncates)


def reply_context(
    call: Call,
    request: RenderedRequest,
    model: str,
    tokenizer: Tokenizer,
    vocabulary: Callable[[], Vocabulary],
    prompts: Sequence[Sequence[int]],
    stats: Sequence[Stats] = (),
) -> ReplyContext:
    def prompt_text(choice: int) -> str:
        prompt = request.prompts[choice // request.n]
        if isinstance(prompt, ChatText):
            return tokenizer.special.without_aliases(prompt.text)
        return prompt if isinstance(prompt, str) else tokenizer.core.decode(tokens_of(prompt, tokenizer))

    bytes_of = cache(lambda token: vocabulary().bytes_of(token))
    return ReplyContext(call.id, call.created, model, request.config, prompts, stats, prompt_text, bytes_of, tokenizer)


def conversation_of(call: Call) -> str:
    """The same for every turn: it is taken from the messages up to the user's first."""
    parsed = call.parsed()
    prompt = parsed.request.prompts[0] if parsed.request.prompts else call.id
    opening: object
    if isinstance(prompt, ChatRequest) and prompt.after:
        opening = prompt.after[:_OPENING]
    elif isinstance(prompt, ChatRequest):
        first = next((at for at, message in enumerate(prompt.messages) if message["role"] == "user"), 0)
        opening = [message["content"] for message in prompt.messages[: first + 1]]
    else:
        prompt = prompt.prefix if isinstance(prompt, Infill) else prompt
        opening = (prompt.parts if isinstance(prompt, Spliced) else prompt)[:_OPENING]
    return hashlib.sha256(json.dumps([call.tenant, parsed.conversation or opening]).encode()).hexdigest()
