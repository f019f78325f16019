"""Large tokenizers, kept in the form that the library builds fastest. It cannot store one that it has built."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from forerun import _native, storage
from forerun.ownership import TOKENIZER
from forerun.text.core import Core, Json, build_core

LARGE = 65_536  # tokens
_MOST_CHARACTERS = 1024  # of a merge. The time to judge one grows with the square
_MAGIC = b"forerun tokenizer 1\n"
_HEADER_BYTES = len(_MAGIC) + 16


def stored_tokenizers(label: str) -> list[Path]:
    return storage.written(storage.home() / "models", TOKENIZER, f"{label}.tokenizer")


def compact(spec: Json) -> str:
    """The same tokenizer. Many list every way to cut a token in two as a merge, of which only one is ever made."""
    model = spec["model"]
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if len(model.get("merges", ())) > LARGE and not (affixed or model.get("dropout")):
        specials = [token["content"] for token in spec.get("added_tokens", ()) if token["special"]]
        model = model | {"merges": _live(model["merges"], [model.get("unk_token"), *specials])}
    others = {name: part for name, part in spec.items() if name != "model"}
    return json.dumps(others | {"model": model}, separators=(",", ":"), check_circular=False)


def _live(merges: list[Any], specials: list[str | None]) -> list[Any]:
    pairs: list[Any] = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in merges]
    texts = list(map("".join, pairs))
    if max(map(len, texts)) > _MOST_CHARACTERS:
        return merges
    # A byte or the unknown token is not made from its characters, and an alias takes a special token's merges away.
    starts = {"<", "[", *(token[0] for token in specials if token)}
    judged = zip(pairs, texts, _native.live_merges(pairs), strict=True)
    pairs = [pair for pair, text, live in judged if live or not starts.isdisjoint(text)]
    return pairs if " " in "".join(texts) else list(map(" ".join, pairs))  # the library reads strings faster


def _header(source: bytes, content: bytes) -> bytes:
    checksum = xxhash.xxh3_128(source)
    checksum.update(content)
    return _MAGIC + checksum.digest()


def kept(label: str, source: bytes, build: Callable[[], tuple[str, Core]]) -> tuple[str, Core]:
    """A tokenizer's JSON and core. `source` is all that `build` makes them from.

    The file is a cache: if it is damaged, or cannot be written, the next start only takes longer.
    """
    path = storage.home() / "models" / f"{label}.tokenizer"
    with suppress(OSError):
        data = path.read_bytes()
        if data[:_HEADER_BYTES] == _header(source, content := data[_HEADER_BYTES:]):
            return (text := content.decode()), build_core(text)
    text, core = build()
    with suppress(OSError), storage.locked(path), storage.replacing(path, TOKENIZER, durable=False) as file:
        file.write(_header(source, content := text.encode()) + content)
    return text, core
