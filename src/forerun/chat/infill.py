"""Fill in the middle: the prompt with which a code model writes the text between a prefix and a suffix."""

from typing import NamedTuple

from forerun.chat.request import Infill
from forerun.text.special import SpecialTokens


class InfillTokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    repository: str = ""
    file: str = ""


_KNOWN = (
    InfillTokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"),  # Qwen
    InfillTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<repo_name>", "<file_sep>"),  # StarCoder, Granite
    InfillTokens("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    InfillTokens(*(f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end"))),  # DeepSeek
    InfillTokens("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    InfillTokens("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)


def infill_tokens(special: SpecialTokens) -> InfillTokens | None:
    return next((tokens for tokens in _KNOWN if special.ids.keys() >= set(tokens[:3])), None)


def infill_text(infill: Infill, tokens: InfillTokens, special: SpecialTokens) -> str:
    """With aliases for the special tokens, so that the code stays text."""
    prefix, suffix, middle, repository, file = (special.alias(one) if one in special.ids else "" for one in tokens)
    if not infill.files:
        context = ""
    elif file:
        listed = "".join(f"{file}{name}\n{text}" for name, text in infill.files)
        context = f"{repository and repository + 'project' + chr(10)}{listed}{file}file\n"
    else:
        context = "".join(f"{name}\n{text}\n\n" for name, text in infill.files)
    return context + prefix + infill.prefix + suffix + infill.suffix + middle
