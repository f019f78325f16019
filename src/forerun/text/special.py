"""Special tokens, and keeping text from turning into them.

A tokenizer reads `<|im_end|>` as that token wherever it stands. So there is a second tokenizer in which each such
token has a secret alias for a name: there `<|im_end|>` is ordinary text, and only the alias makes the token.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Self

from forerun.text.core import Core, Json, added_tokens, part_of


@dataclass(frozen=True)
class SpecialTokens:
    ids: Mapping[str, int]  # of the control tokens and the tags
    control: frozenset[str]  # never shown in an answer, unlike a tag such as <think>
    normalized: bool  # whether other spellings, such as full-width letters, also make them
    secret: str

    @classmethod
    def of(cls, core: Core, tokenizer_json: str) -> Self:
        added = {
            number: token
            for number, token in added_tokens(core).items()
            if token.special or token.content[:1] + token.content[-1:] in ("<>", "[]")
        }
        return cls(
            {token.content: number for number, token in added.items()},
            frozenset(token.content for token in added.values() if token.special),
            any(token.normalized for token in added.values()) and bool(part_of(tokenizer_json, "normalizer")),
            str(secrets.randbits(96)),
        )

    def alias(self, token: str) -> str:
        return f"<{self.secret}:{self.ids[token]}>"

    def without_aliases(self, text: str) -> str:
        names = {str(number): token for token, number in self.ids.items()}
        return re.sub(f"<{self.secret}:(\\d+)>", lambda found: names[found[1]], text)


def with_aliases(tokenizer_json: str, special: SpecialTokens, parts: Mapping[str, Json | None]) -> str:
    """`parts` replace its own."""

    def renamed(token: str) -> str:
        return special.alias(token) if token in special.ids else token

    settings = json.loads(tokenizer_json) | {"truncation": None, "padding": None, **parts}
    model, ids = settings["model"], special.ids
    for token in settings.get("added_tokens", ()):
        token["content"] = renamed(token["content"])
    # The model's own vocabulary may hold them too, and its merges may build them.
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed(token): number for token, number in model["vocab"].items()}
    else:
        model["vocab"] = [(renamed(token), score) for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [(a, b) for a, b in merges if a not in ids and b not in ids and a + b not in ids]
    return json.dumps(settings)


@lru_cache(64)
def pattern_of(tokens: frozenset[str]) -> str:
    """A regular expression for the longest of them. It is a trie, since some models have thousands."""
    return _trie(sorted(tokens)) if tokens else "(?!)"


def _trie(texts: Collection[str]) -> str:
    first, last = min(texts), max(texts)
    shared = first[: next((at for at, letter in enumerate(first) if letter != last[at]), None)]
    rests = [text[len(shared) :] for text in texts]
    branches = [_trie(list(group)) for letter, group in groupby(rests, lambda rest: rest[:1]) if letter]
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else "")
