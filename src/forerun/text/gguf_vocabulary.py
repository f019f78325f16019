"""A tokenizer from the vocabulary in a GGUF file: byte-level BPE, or SentencePiece's."""

import marshal
from collections.abc import Sequence

import numpy as np
from gguf import TokenType

from forerun import _native
from forerun.checkpoint.metadata import Metadata
from forerun.errors import ModelError
from forerun.models.family import PLAIN, Family
from forerun.models.registry import BY_GGUF_ARCHITECTURE
from forerun.text.core import Core, Json, added_token, build_core
from forerun.text.kept import LARGE, compact, kept
from forerun.text.pre_tokenizers import BYTE_LEVEL, PRE_TOKENIZERS

MAX_TOKEN_CHARACTERS, MAX_ADDED_CHARACTERS = 1024, 1_000_000  # of one token, and of all that are matched whole
_BYTE_LEVEL, _SENTENCE_PIECE, _WITH_MERGES = "gpt2", "llama", "gemma4"  # GGUF's names for the kinds of tokenizer
# Files often name only one end token, and a chat's turn ends with another.
_END_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_END_TEXTS |= {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}


class GgufVocabulary:
    def __init__(self, header: Metadata, label: str | None = None) -> None:
        """With the model's `label`, a large one is kept for later starts."""
        self._settings = settings = header.under("tokenizer.ggml.")
        self._tokens: list[str] = settings.items("tokens", str)
        if not 0 < max(map(len, self._tokens), default=0) <= MAX_TOKEN_CHARACTERS:
            settings.refuse("tokens", f"tokens of at most {MAX_TOKEN_CHARACTERS} characters")
        kinds = [TokenType.NORMAL] * len(self._tokens)
        self._kinds = kinds if settings.get("token_type") is None else settings.items("token_type", int, len(kinds))
        # Fillers only pad the vocabulary to the embedding's height.
        size = next((at + 1 for at in reversed(range(len(kinds))) if self._kinds[at] != TokenType.UNUSED), 0)
        self._ids = dict(zip(reversed(self._tokens[:size]), reversed(range(size)), strict=True))
        self._first_kinds = np.full(size, -1)  # of tokens that are spelled alike, only the first counts
        firsts = np.fromiter(self._ids.values(), int, len(self._ids))
        self._first_kinds[firsts] = np.array(self._kinds)[firsts]
        self.in_order = self._tokens[:size] if len(firsts) == size else None  # as `core` numbers them

        named = {name: self._id(name) for name in ("bos", "eos", "eot", "eom", "unknown", "padding")}
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        self.special = {names[name]: self._tokens[at] for name, at in named.items() if name in names and at is not None}
        # In gpt-oss's format, <|end|> parts the thought from the answer.
        texts = _END_TEXTS - {"<|end|>"} if "<|return|>" in self._ids else _END_TEXTS
        ends = [named["eos"], named["eot"], named["eom"], *map(self._ids.get, texts)]
        ends += settings.items("eos_token_ids", int) if settings.get("eos_token_ids") else []  # as Ollama lists them
        self.end_ids = {token for token in ends if token is not None}

        model = settings.text("model")
        if model not in (_BYTE_LEVEL, _SENTENCE_PIECE, _WITH_MERGES):
            settings.refuse("model", "gpt2 (byte-level BPE), llama (SentencePiece) or gemma4")
        self._family = family = BY_GGUF_ARCHITECTURE.get(header.text("general.architecture", ""), PLAIN)
        spec, bos = self._byte_level() if model == _BYTE_LEVEL else (self._sentence_piece(model), True)
        spec["added_tokens"] = self._whole_tokens(family if model == _SENTENCE_PIECE else PLAIN)
        bos = settings.get("add_bos_token", bos) or model == _WITH_MERGES  # the first such files wrongly say no
        wanted = {"bos": bos, "eos": settings.get("add_eos_token")}
        around = {name: at for name in wanted if wanted[name] and (at := named[name]) is not None}
        spec |= {"version": "1.0", "post_processor": _post_processor(around)}

        def build() -> tuple[str, Core]:
            merges = self._scored_merges() if model == _SENTENCE_PIECE else self._listed_merges()
            text = compact(spec | {"model": spec["model"] | {"vocab": self._ids, "merges": merges}})
            try:
                return text, build_core(text)
            except Exception as error:  # the library raises nothing narrower
                raise self._refusal(merges, str(error)) from None

        if label and size > LARGE:
            ranking = settings.get("scores" if model == _SENTENCE_PIECE else "merges")
            source = marshal.dumps([model, spec, self._tokens, self._first_kinds.tobytes(), ranking], 2)
            self.json, self.core = kept(label, source, build)
        else:
            self.json, self.core = build()

    def _id(self, name: str) -> int | None:
        key = f"{name}_token_id"
        if self._settings.get(key, -1) in (-1, 2**32 - 1):
            return None
        return self._settings.size(key, most=len(self._tokens) - 1, least=0)

    def _places_of(self, *kinds: TokenType) -> list[int]:
        return list(np.flatnonzero(np.isin(self._first_kinds, kinds)).tolist())

    def _refusal(self, merges: Sequence[tuple[str, str]], cause: str = "") -> ModelError:
        wrong = next((" ".join(pair) for pair in merges if not self._ids.keys() >= {*pair, "".join(pair)}), None)
        if wrong is None:
            return ModelError(f"{self._settings.where}tokens make no tokenizer: {cause[:200]}")
        return ModelError(f"{self._settings.where}merges holds {wrong[:80]!r}, which is no token")

    def _listed_merges(self) -> list[tuple[str, str]]:
        lines = self._settings.items("merges", str)
        merges = [line.partition(" ")[::2] for line in lines]
        # The library raises at a merge that is not of the vocabulary, but panics if that is longer than any token.
        if max(map(len, map(str.encode, lines)), default=0) > 1 + max(map(len, map(str.encode, self._ids)), default=0):
            raise self._refusal(merges)
        return merges

    def _pre_tokenizer(self) -> str:
        """Early converters wrote none, and Ollama's writes `default` for one that it does not know."""
        named = self._settings.text("pre", "")
        if named not in ("", "default"):
            return named
        for token, name in self._family.vocabulary.pre_tokenizers.items():
            if token in self._ids:
                return name
        if not named:
            cause = "is missing, so words would be cut wrongly; take a file from a newer converter"
            raise ModelError(f"{self._settings.where}pre {cause}")
        return named

    def _byte_level(self) -> tuple[Json, bool]:
        pre = PRE_TOKENIZERS.get(self._pre_tokenizer())
        if not pre:
            self._settings.refuse("pre", f"one of {', '.join(sorted(PRE_TOKENIZERS))}")
        return {
            "normalizer": {"type": "NFC"} if pre.composed or self._settings.get("normalizer.nfc") else None,
            "pre_tokenizer": pre.described(),
            "decoder": BYTE_LEVEL,
            "model": {"type": "BPE", "ignore_merges": pre.whole_words or self._family.vocabulary.whole_words},
        }, pre.bos

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the token of the highest score: BPE, with those as merges."""
        scores = self._settings.items("scores", int | float, len(self._tokens))
        places = sorted(self._places_of(TokenType.NORMAL), key=scores.__getitem__, reverse=True)
        return _native.last_merges([self._tokens[at] for at in places], list(self._ids))

    def _sentence_piece(self, model: str) -> Json:
        unknown = next((self._tokens[at] for at in reversed(self._places_of(TokenType.UNKNOWN))), None)
        if not unknown and not all(f"<0x{byte:02X}>" in self._ids for byte in range(256)):  # text would be dropped
            self._settings.refuse("tokens", "a vocabulary with every byte, or with a token for the unknown")
        spaced = bool(self._settings.get("add_space_prefix", model == _SENTENCE_PIECE))
        first_space: list[Json] = [{"type": "Prepend", "prepend": "▁"}] * spaced
        decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * spaced
        return {
            "normalizer": {"type": "Sequence", "normalizers": [*first_space, _replace(" ", "▁")]},
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": unknown or None},
        }

    def _whole_tokens(self, family: Family) -> list[Json]:
        special = {
            *self._places_of(TokenType.CONTROL, TokenType.UNKNOWN),
            *(self._ids[end] for end in _END_TEXTS & self._ids.keys()),
        }
        whole = {at: self._tokens[at] for at in sorted(special.union(self._places_of(TokenType.USER_DEFINED)))}
        if sum(map(len, whole.values())) > MAX_ADDED_CHARACTERS:
            raise ModelError(f"{self._settings.where}tokens has over {MAX_ADDED_CHARACTERS} characters of special ones")
        return [
            added_token(at, token, special=at in special, rstrip=family.vocabulary.strips_space_after(token))
            for at, token in whole.items()
            if token
        ]


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _post_processor(around: dict[str, int]) -> Json:
    """It puts the tokens `bos` and `eos`, where they are given, around a text."""
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    bos, eos = ([{"SpecialToken": {"id": name, "type_id": 0}}] * (name in around) for name in ("bos", "eos"))
    special = {name: {"id": name, "ids": [at], "tokens": [name]} for name, at in around.items()}
    return {
        "type": "TemplateProcessing",
        "single": [*bos, first, *eos],
        "pair": [first, second],
        "special_tokens": special,
    }
