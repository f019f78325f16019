"""Counting and spelling tokens in a worker, for a large request that needs no pass of the model, or must be cut.

Tokenizing takes some 250 bytes for each character and cannot be interrupted, but a worker can be stopped.
"""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from forerun.chat.grammar import Vocabulary
from forerun.chat.render import Renderer, tokens_of
from forerun.server.call import Call, Inspect
from forerun.server.prepare import Context, chosen_cut, prepare, reply_context
from forerun.text.tokenizer import Tokenizer

Inspected = tuple[Sequence[str], bytes]  # the names of the unused fields, and the reply
_Result = TypeVar("_Result")


@dataclass
class Inspector:
    """What of a model it takes. A worker is sent it once, as it has megabytes."""

    name: str
    renderer: Renderer
    tokenizer: Tokenizer
    vocab_size: int
    end_ids: Collection[int]
    context: Context

    @property
    def key(self) -> str:
        return self.tokenizer.special.secret

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.vocab_size, self.end_ids)

    def inspect(self, call: Call) -> Inspected:
        request, plan, unused, *_ = prepare(call, self.renderer)
        assert isinstance(plan, Inspect)
        prompts = [tokens_of(prompt, self.tokenizer) for prompt in request.prompts]
        context = reply_context(call, request, self.name, self.tokenizer, lambda: self._vocabulary, prompts)
        return unused, json.dumps(plan.reply(context)).encode()

    def cut(self, call: Call) -> Call:
        return replace(call, cut=chosen_cut(call, self.renderer, self.tokenizer, self.context))

    def keep_and_do(self, work: "Callable[[Inspector, Call], _Result]", call: Call) -> _Result:
        """Only in a worker, which keeps this for `do_again`."""
        _IN_THIS_WORKER.clear()  # a server may have many models
        _IN_THIS_WORKER[self.key] = self
        return work(self, call)


_IN_THIS_WORKER: dict[str, Inspector] = {}


def do_again(key: str, work: Callable[[Inspector, Call], _Result], call: Call) -> _Result | None:
    """None if this worker has not been sent that Inspector."""
    return work(_IN_THIS_WORKER[key], call) if key in _IN_THIS_WORKER else None
