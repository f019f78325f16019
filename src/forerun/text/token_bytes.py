"""The bytes that each token adds to a text."""

import re

from forerun.errors import InputError
from forerun.text.core import added_tokens, stages
from forerun.text.tokenizer import Tokenizer

_SHOWN = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_SHOWN))
# A byte-level vocabulary spells the hidden bytes with later characters. Those bytes' own then spell nothing.
_TO_BYTES = dict(enumerate(_HIDDEN, 256)) | dict.fromkeys(_HIDDEN, 0xFFFD)
_BYTE = re.compile(b"<0x[0-9A-Fa-f]{2}>").fullmatch


def token_bytes(tokenizer: Tokenizer) -> list[bytes]:
    """Empty for a token that makes no text."""
    decoders, tokens = stages(tokenizer.part("decoder")), [token or "" for token in tokenizer.tokens]
    for number, added in (whole := added_tokens(tokenizer.core)).items():
        tokens[number] = added.content  # as it was before any normalizer
    kinds = {decoder.get("type") for decoder in decoders}
    if "ByteFallback" in kinds:
        spaces = [one["pattern"].get("String") for one in decoders if one.get("content") == " " and "pattern" in one]
        space = next(filter(None, reversed(spaces)), " ")
        # All at once, between bytes that UTF-8 never holds.
        found = "\udcff".join(tokens).replace(space, " ").encode(errors="surrogateescape").split(b"\xff")
        return [bytes.fromhex(token[3:5].decode()) if len(token) == 6 and _BYTE(token) else token for token in found]
    if "ByteLevel" not in kinds:
        raise InputError("schemas, tools and logprobs are not supported with this tokenizer: it does not spell bytes")
    return [_unspelled(token, number in whole) for number, token in enumerate(tokens)]


def _unspelled(token: str, is_added: bool) -> bytes:
    try:
        return token.translate(_TO_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode() if is_added else b""
