"""Small tokenizers, written as `tokenizer.json` so that each generation of the library reads them."""

import json
from pathlib import Path

from forerun.text.core import added_token, build_core

_SHOWN = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _SHOWN]
# Byte-level BPE spells each byte as a character that can be seen.
SPELLING = {byte: chr(byte) for byte in _SHOWN} | {byte: chr(256 + at) for at, byte in enumerate(_HIDDEN)}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


class TokenizerFile:
    def __init__(self, tokens, merges=(), **parts):
        self.vocab, self.merges = {token: at for at, token in enumerate(tokens)}, list(merges)
        model = {"type": "BPE", "vocab": self.vocab, "merges": self.merges}
        self.settings = {"version": "1.0", "added_tokens": [], "model": model} | parts

    @property
    def ids(self):
        return self.vocab | {token["content"]: token["id"] for token in self.settings["added_tokens"]}

    def add_tokens(self, tokens, special=False, **flags):
        for token in tokens:
            number = self.ids.get(token, len(self.ids))
            self.settings["added_tokens"].append(
                added_token(number, token, special=special) | {"normalized": not special} | flags
            )

    def add_special_tokens(self, tokens, **flags):
        self.add_tokens(tokens, special=True, **flags)

    def save(self, path):
        Path(path).write_text(json.dumps(self.settings))

    def core(self):
        return build_core(json.dumps(self.settings))


def byte_tokenizer(words=(), cut_into_words=True):
    """Each of the `words` is a token too."""
    cutting = BYTE_LEVEL | {"use_regex": cut_into_words}
    tokenizer = TokenizerFile(sorted(SPELLING.values()), pre_tokenizer=cutting, decoder=BYTE_LEVEL)
    for word in ("".join(map(SPELLING.get, word.encode())) for word in words):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokenizer.vocab:
                tokenizer.vocab[word[:end]] = len(tokenizer.vocab)
                tokenizer.merges.append([word[: end - 1], word[end - 1]])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer
