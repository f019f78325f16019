"""From a call's bytes to its rendered prompts: the work that a worker process can do."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

from forerun.chat.grammar import try_grammar
from forerun.chat.render import RenderedRequest, Renderer
from forerun.chat.request import ChatRequest, Infill
from forerun.server.call import Call, Generate, Inspect, Parsed

_OPENING = 256  # characters or tokens of a raw prompt that stand for its conversation


class Prepared(NamedTuple):
    request: RenderedRequest
    plan: Generate | Inspect
    unused: Sequence[str]


def prepare_small(call: Call, renderer: Renderer) -> Prepared | None:
    """None if it has a grammar, which must first be tried where a crash does no harm."""
    parsed = call.parse(call)
    return None if parsed.request.constrained and isinstance(parsed.plan, Generate) else _rendered(parsed, renderer)


def prepare(call: Call, renderer: Renderer) -> Prepared:
    prepared = _rendered(call.parse(call), renderer)
    for lark in set(filter(None, prepared.request.grammars)):
        try_grammar(lark)
    return prepared


def _rendered(parsed: Parsed, renderer: Renderer) -> Prepared:
    request = renderer.render(parsed.request, with_grammars=isinstance(parsed.plan, Generate))
    return Prepared(request, parsed.plan, list(dict.fromkeys([*parsed.unused, *request.unused])))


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
