"""From a call's bytes to its rendered prompts: the work that a worker process can do."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

from forerun.chat.grammar import try_grammar
from forerun.chat.render import RenderedRequest, Renderer
from forerun.chat.request import ChatRequest
from forerun.server.call import Call, Reply, ReplyContext

_OPENING = 256  # characters or tokens of a raw prompt that stand for its conversation


class Prepared(NamedTuple):
    request: RenderedRequest
    streams: bool
    new_reply: Callable[[ReplyContext], Reply]


def prepare_small(call: Call, renderer: Renderer) -> Prepared | None:
    """None if it has a grammar, which must first be tried where a crash does no harm."""
    request, streams, new_reply, _ = call.parse(call)
    return None if request.constrained else Prepared(renderer.render(request), streams, new_reply)


def prepare(call: Call, renderer: Renderer) -> Prepared:
    request, streams, new_reply, _ = call.parse(call)
    if lark := renderer.grammar(request, tags={}):
        try_grammar(lark)
    return Prepared(renderer.render(request), streams, new_reply)


def conversation_of(call: Call) -> str:
    """The same for every turn: it is taken from the messages up to the user's first."""
    parsed = call.parse(call)
    prompt = parsed.request.prompts[0]
    opening: object
    if isinstance(prompt, ChatRequest):
        first = next((at for at, message in enumerate(prompt.messages) if message["role"] == "user"), 0)
        opening = [message["content"] for message in prompt.messages[: first + 1]]
    else:
        opening = prompt[:_OPENING]
    return hashlib.sha256(json.dumps([call.tenant, parsed.conversation or opening]).encode()).hexdigest()
