"""From a call's bytes to its rendered prompts: the work that a worker process can do."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from forerun.chat.grammar import Vocabulary, try_grammar
from forerun.chat.render import ChatText, RenderedRequest, Renderer
from forerun.chat.request import ChatRequest, Infill, Message
from forerun.core.request import Stats
from forerun.errors import ContextError
from forerun.server.call import Call, Generate, Inspect, Parsed, ReplyContext
from forerun.text.tokenizer import Tokenizer

_OPENING = 256  # characters or tokens of a raw prompt that stand for its conversation


class Prepared(NamedTuple):
    request: RenderedRequest
    plan: Generate | Inspect
    unused: Sequence[str]


def prepare_small(call: Call, renderer: Renderer) -> Prepared | None:
    """None if it has a grammar, which must first be tried where a crash does no harm."""
    parsed = call.parse(call)
    return None if parsed.request.constrained and isinstance(parsed.plan, Generate) else _rendered(parsed, renderer)


class Context(NamedTuple):
    """Enough to refuse thousands of messages without rendering them, which takes some templates minutes."""

    tokens: int
    exchange_tokens: int = 2  # the fewest that a question and its answer take

    def check(self, messages: Sequence[Message]) -> None:
        roles = [message["role"] for message in messages if message["content"].strip()]
        exchanges = sum(pair == ("user", "assistant") for pair in pairwise(roles))
        if (least := len(roles) + exchanges * (self.exchange_tokens - 2)) >= self.tokens:
            raise ContextError("prompt", f"at least {least}", self.tokens)


def prepare(call: Call, renderer: Renderer, context: Context | None = None) -> Prepared:
    parsed = call.parse(call)
    for prompt in parsed.request.prompts:
        if context and isinstance(prompt, ChatRequest):
            context.check(prompt.messages)
    prepared = _rendered(parsed, renderer)
    for lark in set(filter(None, prepared.request.grammars)):
        try_grammar(lark)
    return prepared


def _rendered(parsed: Parsed, renderer: Renderer) -> Prepared:
    request = renderer.render(parsed.request, with_grammars=isinstance(parsed.plan, Generate))
    return Prepared(request, parsed.plan, list(dict.fromkeys([*parsed.unused, *request.unused])))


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
        return tokenizer.core.decode(prompt) if isinstance(prompt, list) else prompt

    bytes_of = cache(lambda token: vocabulary().bytes_of(token))
    return ReplyContext(call.id, call.created, model, request.config, prompts, stats, prompt_text, bytes_of, tokenizer)


def conversation_of(call: Call) -> str:
    """The same for every turn: it is taken from the messages up to the user's first."""
    parsed = call.parse(call)
    prompt = parsed.request.prompts[0] if parsed.request.prompts else call.id
    opening: object
    if isinstance(prompt, ChatRequest):
        first = next((at for at, message in enumerate(prompt.messages) if message["role"] == "user"), 0)
        opening = [message["content"] for message in prompt.messages[: first + 1]]
    else:
        opening = (prompt.prefix if isinstance(prompt, Infill) else prompt)[:_OPENING]
    return hashlib.sha256(json.dumps([call.tenant, parsed.conversation or opening]).encode()).hexdigest()
