"""A model that says what it is told to, so that thinking and tool calls can be tested without weights.

As a program, this file is `forerun` with that model's back end.
"""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from support.fakes import FakeBackend
from support.models import CONFIG
from support.vocabularies import byte_tokenizer

from forerun.cli import main
from forerun.core.protocols import PassResult
from forerun.text.tokenizer import Tokenizer

FAILS = "\a"  # in a script
_WORDS = ["\n\n", '{"', '":', '",', '"}', "}}", ">\n", "</", ' "', "name", "think", "tool", "the", "Paris", "Hi"]


def say(text):
    """Words for a message. The last ones in a prompt make the model answer with this text."""
    return f"say-{text.encode().hex()}."


def write_scripted(folder, template, *, tags=(), controls=(), words=True):
    """With `words`, some tokens span the edges of markers and of JSON's parts."""
    tokenizer = byte_tokenizer(_WORDS * words, cut_into_words=False)
    tokenizer.add_special_tokens(controls)
    tokenizer.add_tokens(list(tags))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"eos_token_id": tokenizer.ids["</s>"]}))
    named = {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


class ScriptedBackend(FakeBackend):
    """Where a grammar or a budget takes it off its script, it goes on from the longest ending that is in it."""

    name = summary = "scripted"
    max_context = 30_000

    def __init__(self, checkpoint):
        super().__init__()
        self._core = Tokenizer(checkpoint.files).core
        self.vocab_size, self._end = self._core.get_vocab_size(), self._core.token_to_id("</s>")

    def forward(self, work):
        rows = []
        for feed in work.feeds:
            feed.cache.tree, paths = feed.tokens, []
            if not feed.n_logits:
                continue
            for token, parent in zip(feed.tokens, feed.parents, strict=True):
                paths.append([*(paths[parent] if parent >= 0 else ()), token])
            text, start = feed.cache.tokens, feed.sampler.prompt_length
            told = re.findall(r"say-([0-9a-f]*)\.", self._text((text + paths[-1])[:start]))
            script = bytes.fromhex(told[-1]).decode() if told else "Hi"
            rows += (self._row(script, (text + path)[start:]) for path in paths[-feed.n_logits :])
        return PassResult(np.array(rows, np.float32).reshape(-1, self.vocab_size))

    def _text(self, tokens):
        return self._core.decode(tokens, skip_special_tokens=False)

    def _row(self, script, answer):
        planned = self._core.encode(script).ids
        if planned[: len(answer)] == answer:
            rest = planned[len(answer) :]
        else:
            said = self._text(answer)
            ending = next(said[at:] for at in range(len(said) + 1) if said[at:] in script)
            rest = self._core.encode(script[script.index(ending) + len(ending) :]).ids
        if self._text(rest[:1]) == FAILS:
            raise RuntimeError("the script says so")
        row = np.zeros(self.vocab_size)
        if rest:  # a grammar may allow only a shorter token, or another cut of the same text
            for length in range(1, 6):
                if len(start := self._core.encode(self._text(rest[:5])[:length]).ids) == 1:
                    row[start] = 40 + length
        row[self._end] = 20
        row[rest[0] if rest else self._end] = 60
        return row


def scripted_command(*arguments):
    return [sys.executable, __file__, *map(str, arguments)]


def scripted():
    return mock.patch(
        "forerun.runtime.model.load_backend",
        lambda config, checkpoint, choice, cpu: (ScriptedBackend(checkpoint), choice),
    )


if __name__ == "__main__":
    with scripted():
        sys.exit(main(sys.argv[1:]))
