"""The tokenizers library, across the change of its API in 1.0. transformers still holds it below that.

Both generations read the first format of `tokenizer.json`, so a tokenizer is passed around as that text.
Their tokenizers agree in `encode`, `decode`, `token_to_id`, `id_to_token` and `get_vocab_size`; the rest is here.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers.decoders import DecodeStream

Json = dict[str, Any]
Step = Callable[[int | list[int]], str | None]
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")

if TYPE_CHECKING or not _COMPILES:  # noqa: SIM108 (mypy takes no expression for a type)
    Core = tokenizers.Tokenizer
else:
    Core = tokenizers.CompiledTokenizer


def build_core(tokenizer_json: str) -> Core:
    """A tokenizer saved during training can carry truncation and padding, which would change prompts silently."""
    if not _COMPILES and re.match(r'\s*{\s*"version"\s*:\s*"2', tokenizer_json):
        raise ValueError("its format 2.0 needs tokenizers 1.0; install that, or take a GGUF file of the model")
    made: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
    if _COMPILES:
        made.truncation = made.padding = None
        made = made.compile()
    else:
        made.no_truncation()
        made.no_padding()
    core: Core = made
    return core


def part_of(tokenizer_json: str, name: str) -> Json | None:
    """A stage, such as "decoder", without parsing the vocabulary. A token of that name is followed by no object."""
    found = re.search(rf'"{name}"\s*:\s*(?=[{{n])', tokenizer_json)
    return json.JSONDecoder().raw_decode(tokenizer_json, found.end())[0] if found else None


def stages(part: Json | None) -> list[Json]:
    """Those that a sequence of them holds, at any depth."""
    if part and part.get("type") == "Sequence":
        return [stage for inner in part.values() if isinstance(inner, list) for one in inner for stage in stages(one)]
    return [part] if part else []


def without_first_space(part: Json | None) -> Json | None:
    """A normalizer or a pre-tokenizer, in either format of the file."""
    kind = part and part.get("type")
    if not part or kind == "Prepend":
        return None
    if kind == "Sequence":
        lists = {name: inner for name, inner in part.items() if isinstance(inner, list)}
        return part | {name: list(filter(None, map(without_first_space, inner))) for name, inner in lists.items()}
    return part | {"prepend" if "prepend" in part else "prepend_scheme": "never"} if kind == "Metaspace" else part


def encode(core: Any, text: str, add_special_tokens: bool) -> list[int]:
    """It lets other threads run meanwhile, which `encode` did not before 1.0."""
    encode_batch = core.encode_batch if _COMPILES else core.encode_batch_fast
    return list(encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def decode_all(core: Any, tokens: list[int]) -> str:
    """With special tokens. Likewise, it lets other threads run."""
    return str(core.decode(tokens, False) if _COMPILES else core.decode_batch([tokens], False)[0])


def decode_stream(core: Any) -> Step:
    """A function that takes the next tokens, and gives their text once it ends in a whole character."""
    step: Step = (
        core.decode_stream(skip_special_tokens=True).step
        if _COMPILES
        else partial(DecodeStream(skip_special_tokens=True).step, core)
    )
    return step


def added_tokens(core: Any) -> dict[int, tokenizers.AddedToken]:
    return dict(core.added_tokens if _COMPILES else core.get_added_tokens_decoder())


def added_token(number: int, content: str, *, special: bool, rstrip: bool = False) -> Json:
    """An entry of `tokenizer.json` for a token that is matched whole."""
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": False, "special": special}
    return {"id": number, "content": content} | flags
