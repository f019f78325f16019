"""A tokenizer from the vocabulary in a GGUF file: byte-level BPE, or SentencePiece's."""

from collections.abc import Sequence
from typing import NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from forerun.checkpoint.metadata import Metadata
from forerun.errors import ModelError
from forerun.models.family import PLAIN, Family
from forerun.models.registry import BY_GGUF_ARCHITECTURE

MAX_TOKEN_CHARACTERS, MAX_ADDED_CHARACTERS = 1024, 1_000_000  # of one token, and of all that are matched whole
_MAX_MERGES = 4_000_000
_BYTE_LEVEL, _SENTENCE_PIECE = "gpt2", "llama"  # GGUF's names for the two kinds of tokenizer
# Files often name only one end token, and a chat's turn ends with another.
_END_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"}
_END_TEXTS |= {"<end_of_turn>", "<eos>"}

_SHORT_FORMS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+"
_MARKED = r"\p{L}\p{M}"


def _pattern(words: str, digits: int, after_signs: str = "", letters: str = r"\p{L}") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str = "") -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


class _PreTokenizer(NamedTuple):
    """How a text is cut before BPE. A file holds only a name for that."""

    pattern: str | None = None  # None for GPT-2's
    lone_digits: bool = False
    composed: bool = False  # Unicode's NFC comes first
    whole_words: bool = False  # a word in the vocabulary is taken without merging
    bos: bool = False  # if the file does not say


_PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer(),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _PreTokenizer(lone_digits=True)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"), _PreTokenizer(_pattern(_WORDS, 3), whole_words=True, bos=True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _PreTokenizer(_pattern(_WORDS, 3))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer(_pattern(_WORDS, 1), composed=True)),
    "qwen35": _PreTokenizer(_pattern(f"{_SHORT_FORMS}|{_LEAD}[{_MARKED}]+", 1, letters=_MARKED), composed=True),
    "tekken": _PreTokenizer(_pattern(_cased_words(), 1, "/"), whole_words=True, bos=True),
    "gpt-4o": _PreTokenizer(_pattern(_cased_words(f"{_SHORT_FORMS}?"), 3, "/")),
}


class GgufVocabulary:
    def __init__(self, header: Metadata) -> None:
        self._settings = settings = header.under("tokenizer.ggml.")
        self._tokens: list[str] = settings.items("tokens", str)
        if not 0 < max(map(len, self._tokens), default=0) <= MAX_TOKEN_CHARACTERS:
            settings.refuse("tokens", f"tokens of at most {MAX_TOKEN_CHARACTERS} characters")
        kinds = [TokenType.NORMAL] * len(self._tokens)
        self._kinds = kinds if settings.get("token_type") is None else settings.items("token_type", int, len(kinds))
        # Fillers only pad the vocabulary to the embedding's height.
        size = max((at + 1 for at, kind in enumerate(self._kinds) if kind != TokenType.UNUSED), default=0)
        self._ids = {token: at for at, token in reversed(list(enumerate(self._tokens[:size])))}

        named = {name: self._id(name) for name in ("bos", "eos", "eot", "eom", "unknown", "padding")}
        names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
        self.special = {names[name]: self._tokens[at] for name, at in named.items() if name in names and at is not None}
        ends = [named["eos"], named["eot"], named["eom"], *map(self._ids.get, _END_TEXTS)]
        self.end_ids = {token for token in ends if token is not None}

        model = settings.text("model")
        if model not in (_BYTE_LEVEL, _SENTENCE_PIECE):
            settings.refuse("model", "gpt2 (byte-level BPE) or llama (SentencePiece)")
        self.core, bos = self._byte_level() if model == _BYTE_LEVEL else (self._sentence_piece(), True)
        family = BY_GGUF_ARCHITECTURE.get(header.text("general.architecture", ""), PLAIN)
        self._add_whole_tokens(family if model == _SENTENCE_PIECE else PLAIN)
        wanted = {"bos": settings.get("add_bos_token", bos), "eos": settings.get("add_eos_token")}
        around = [(name, named[name]) for name in wanted if wanted[name] and named[name] is not None]
        pieces = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in dict(around)]
        self.core.post_processor = processors.TemplateProcessing(single=pieces, special_tokens=around)

    def _id(self, name: str) -> int | None:
        key = f"{name}_token_id"
        if self._settings.get(key, -1) in (-1, 2**32 - 1):
            return None
        return self._settings.size(key, most=len(self._tokens) - 1, least=0)

    def _bpe(self, merges: Sequence[tuple[str, str]], **options: object) -> tokenizers.Tokenizer:
        # The library would panic at some merges that are not of the vocabulary, where it should raise.
        for left, right in merges:
            if left not in self._ids or right not in self._ids or left + right not in self._ids:
                raise ModelError(f"{self._settings.where}merges holds {f'{left} {right}'[:80]!r}, which is no token")
        return tokenizers.Tokenizer(models.BPE(self._ids, merges, **options))

    def _byte_level(self) -> tuple[tokenizers.Tokenizer, bool]:
        pre = _PRE_TOKENIZERS.get(self._settings.text("pre"))
        if not pre:
            self._settings.refuse("pre", f"one of {', '.join(_PRE_TOKENIZERS)}")
        merges = [merge.partition(" ")[::2] for merge in self._settings.items("merges", str)]
        core = self._bpe(merges, ignore_merges=pre.whole_words)
        steps: list[pre_tokenizers.PreTokenizer] = []
        steps += [pre_tokenizers.Digits(individual_digits=True)] if pre.lone_digits else []
        steps += [pre_tokenizers.Split(Regex(pre.pattern), "isolated")] if pre.pattern else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pre.pattern))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        if pre.composed:
            core.normalizer = normalizers.NFC()
        return core, pre.bos

    def _sentence_piece(self) -> tokenizers.Tokenizer:
        """It joins the neighbours that make the token of the highest score, which is BPE with those as merges."""
        scores, ids = self._settings.items("scores", int | float, len(self._tokens)), self._ids
        merges: list[tuple[str, str]] = []
        for token, at in sorted(ids.items(), key=lambda item: (-scores[item[1]], item[1])):
            if self._kinds[at] == TokenType.NORMAL:
                cuts = [cut for cut in range(len(token) - 1, 0, -1) if token[:cut] in ids and token[cut:] in ids]
                merges += [(token[:cut], token[cut:]) for cut in cuts]
            if len(merges) > _MAX_MERGES:
                self._settings.refuse("tokens", f"a vocabulary of at most {_MAX_MERGES} merges")
        unknown = next((token for token, at in ids.items() if self._kinds[at] == TokenType.UNKNOWN), None)
        if not unknown and not all(f"<0x{byte:02X}>" in ids for byte in range(256)):  # text would be dropped
            self._settings.refuse("tokens", "a vocabulary with every byte, or with a token for the unknown")
        core = self._bpe(merges, byte_fallback=True, fuse_unk=True, **({"unk_token": unknown} if unknown else {}))
        spaced = bool(self._settings.get("add_space_prefix", True))
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * spaced + [normalizers.Replace(" ", "▁")])
        core.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()] + [decoders.Strip(" ", 1)] * spaced
        )
        return core

    def _add_whole_tokens(self, family: Family) -> None:
        added = []
        for token, at in self._ids.items():
            special = self._kinds[at] in (TokenType.CONTROL, TokenType.UNKNOWN) or token in _END_TEXTS
            if special or self._kinds[at] == TokenType.USER_DEFINED:
                rstrip = family.gguf_strips_space_after(token)
                added.append(AddedToken(token, special=special, normalized=False, rstrip=rstrip))
        if sum(len(token.content) for token in added) > MAX_ADDED_CHARACTERS:
            raise ModelError(f"{self._settings.where}tokens has over {MAX_ADDED_CHARACTERS} characters of special ones")
        self.core.add_tokens(added)
