"""Counting and spelling tokens in a worker process, for a large request that needs no pass of the model.

Tokenizing takes some 250 bytes for each character and cannot be interrupted, but a worker can be stopped.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from forerun.chat.grammar import Vocabulary
from forerun.chat.render import Renderer, tokens_of
from forerun.server.call import Call, Inspect
from forerun.server.prepare import prepare, reply_context
from forerun.text.tokenizer import Tokenizer

Inspected = tuple[Sequence[str], bytes]  # the names of the unused fields, and the reply


@dataclass
class Inspector:
    """What of a model it takes. A worker is sent it once, as it has megabytes."""

    name: str
    renderer: Renderer
    tokenizer: Tokenizer
    vocab_size: int
    end_ids: Collection[int]

    @property
    def key(self) -> str:
        return self.tokenizer.special.secret

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.vocab_size, self.end_ids)

    def inspect(self, call: Call) -> Inspected:
        """Only in a worker, which keeps this for `inspect_again`."""
        _IN_THIS_WORKER[self.key] = self
        request, plan, unused = prepare(call, self.renderer)
        assert isinstance(plan, Inspect)
        prompts = [tokens_of(prompt, self.tokenizer) for prompt in request.prompts]
        context = reply_context(call, request, self.name, self.tokenizer, lambda: self._vocabulary, prompts)
        return unused, json.dumps(plan.reply(context)).encode()


_IN_THIS_WORKER: dict[str, Inspector] = {}


def inspect_again(key: str, call: Call) -> Inspected | None:
    """None if this worker has not been sent that Inspector."""
    return _IN_THIS_WORKER[key].inspect(call) if key in _IN_THIS_WORKER else None
