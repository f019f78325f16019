"""How byte-level BPE cuts a text before it merges. A GGUF file holds only a name for that."""

import re
from typing import NamedTuple

from forerun.text.core import Json

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_SHORT_FORMS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SHORT_FORMS}|{_LEAD}\p{{L}}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKED = r"\p{L}\p{M}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ASIAN = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_CASED = r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10CD}-\x{10FF}\x{1D400}-\x{1D7FF}]]"
_SIGNS = r"[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]"


def _cuts(words: str, digits: int, after_signs: str = "", letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}",)


def _cased_words(ending: str = "") -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


class PreTokenizer(NamedTuple):
    cuts: tuple[str, ...] = (_GPT2,)  # each pattern cuts the pieces that the one before left
    composed: bool = False  # Unicode's NFC comes first
    whole_words: bool = False  # a word in the vocabulary is taken without merging
    bos: bool = False  # if the file does not say

    def described(self) -> Json:
        """As `tokenizer.json` has it."""
        splits = [
            {"type": "Split", "pattern": {"Regex": cut}, "behavior": "Isolated", "invert": False} for cut in self.cuts
        ]
        return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]}


_KANA_AND_HAN = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_WORDS_AND_SYMBOLS = (
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[{_MARKED}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_CLAUSES = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_O200K = _cuts(_cased_words(f"{_SHORT_FORMS}?"), 3, "/")
_WITHOUT_HAN = re.sub(r"(\\p\{Lo\}\\p\{M\})\]", r"\1&&[^\\p{Han}]]", _cased_words(f"{_SHORT_FORMS}?"))

_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer(),
    "smollm refact starcoder command-r codeshell exaone minerva-7b mellum2": PreTokenizer((r"\p{N}", _GPT2)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0": PreTokenizer(
        _cuts(_WORDS, 3), whole_words=True, bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_cuts(_WORDS, 3)),
    "glm4 glm5": PreTokenizer(_cuts(_WORDS, 3), whole_words=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_cuts(_WORDS, 1), composed=True),
    "stablelm2 hunyuan solar-open grok-2 megrez kormo domyn-edge bailingmoe bailingmoe2": PreTokenizer(
        _cuts(_WORDS, 1)
    ),
    "laguna": PreTokenizer((r"\n+", *_cuts(_WORDS, 1))),
    "seed-coder": PreTokenizer((rf"{_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}",)),
    "qwen35": PreTokenizer(_cuts(f"{_SHORT_FORMS}|{_LEAD}[{_MARKED}]+", 1, letters=_MARKED), composed=True),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", *_cuts(_WORDS, 3)), whole_words=True),
    "tekken pixtral": PreTokenizer(_cuts(_cased_words(), 1, "/"), whole_words=True, bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(_O200K),
    "inkling2": PreTokenizer(_O200K, whole_words=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", *_O200K)),
    "kimi-k2": PreTokenizer(_cuts(rf"\p{{Han}}+|{_WITHOUT_HAN}", 3)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_CLAUSES,)),
    "viking": PreTokenizer((_CLAUSES, r"\p{N}")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    "deepseek-llm": PreTokenizer((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_SIGNS}+", r"\s+\z", _ASIAN, r"\p{N}+")),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((r"\p{N}{1,3}", _KANA_AND_HAN, _WORDS_AND_SYMBOLS)),
}
PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}
