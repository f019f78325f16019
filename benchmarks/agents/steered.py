"""`forerun`, with its model held to the answers in a file, so that a small one goes through a whole session.

All else is real: the passes, the caches and the grammar, which must allow each token.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

from forerun.cli import main
from forerun.runtime.job import Job
from forerun.runtime.model import Model
from forerun.server.service import Service

FOLDER = Path(os.environ.get("FORERUN_HOME", ""))


class Steered:
    """A Constraint."""

    def __init__(self, grammar, tokens, size):
        self._grammar, self._tokens, self._size = grammar, tokens, size

    def ready(self):
        return not self._grammar or self._grammar.ready()

    def allowed(self):
        mask = self._grammar.allowed() if self._grammar else None
        assert mask is None or mask[self._tokens[0]], "the grammar forbids the answer"
        return np.arange(self._size) == self._tokens[0]

    def accept(self, token):
        del self._tokens[0]
        if self._grammar:
            self._grammar.accept(token)

    def steer(self, tree, nodes):
        return tree.best(1)


def sampler(model, options, prompt, constraint=None, seed_offset=0, plain=Model.sampler):
    """A request without tools is for a title or a summary, and is no turn of the session."""
    text, answers = "A title", json.loads((FOLDER / "answers.json").read_text())
    if constraint and answers:
        text = answers.pop(0)
        (FOLDER / "answers.json").write_text(json.dumps(answers))
    if model.tokenizer.core.decode(prompt[-3:], False).rstrip().endswith("<think>"):
        text = text.removeprefix("<think>\n") + "\n</think>\n\nA title" * ("</think>" not in text)
    tokens = [*model.tokenizer.encode(text), min(model.end_ids, key=lambda end: end not in prompt)]
    return plain(model, options, prompt, Steered(constraint, tokens, model.backend.vocab_size), seed_offset)


async def answer(service, call, plain=Service.answer):
    with (FOLDER / "bodies.jsonl").open("a") as file:
        print(json.dumps(json.loads(call.body)), file=file)
    async for part in plain(service, call):
        yield part


def finished(job, *arguments, plain=Job._finished):
    request = job.request
    turn = {"tokens": request.tokens, "prompt": request.prompt_length, "cached": request.stats.cached_tokens}
    with (FOLDER / "turns.jsonl").open("a") as file:
        print(json.dumps(turn), file=file)
    return plain(job, *arguments)


if __name__ == "__main__":
    Model.sampler, Service.answer, Job._finished = sampler, answer, finished
    sys.exit(main())
