"""Rendering a conversation so that only the template makes special tokens. In a message or a variable they are text."""

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from forerun.chat.request import ChatRequest
from forerun.chat.template import ChatTemplate
from forerun.errors import ForerunError, InputError
from forerun.text.special import SpecialTokens, pattern_of

_SAMPLE_ROLES = ("user assistant user", "system user", "user assistant tool")

Render = Callable[[ChatRequest], str]


def new_mark() -> str:
    """Digits go through any filter of a template unchanged."""
    return str(secrets.randbits(96))


def protected_tokens(template: ChatTemplate, special: SpecialTokens, delimiters: tuple[str, ...]) -> frozenset[str]:
    """Some tokenizers do not mark the tags between turns as special, so the template is asked which they are."""
    tags, samples = special.ids.keys() - special.control, "".join(delimiters)
    for roles in _SAMPLE_ROLES if tags else ():
        with suppress(ForerunError):
            samples += template.render([{"role": role, "content": "a"} for role in roles.split()], finished=True)
    return special.control | {tag for tag in tags if tag in samples}


def guarded(chat: ChatRequest, render: Render, special: SpecialTokens, protected: frozenset[str]) -> tuple[str, bool]:
    """The text, and whether the template's special tokens stand there as their aliases."""
    mark = new_mark()  # after a token's first character, it disarms the token
    text = render(_marked(chat, mark, protected, protected & special.control))
    # A template that edits or joins texts could assemble a token from pieces. It shows as one more than there is
    # with every first character disarmed, which is not done at once, as templates look for such text as </think>.
    firsts, armed = frozenset(token[0] for token in protected), re.compile(f"{pattern_of(protected)}(?!{mark})")
    strict = render(_marked(chat, mark, firsts, firsts))
    if len(armed.findall(text)) > len(armed.findall(strict)):
        text = strict
    if mark not in text and not (special.normalized and protected):
        return text, False
    text = re.sub(f"{pattern_of(frozenset(special.ids))}(?!{mark})", lambda found: special.alias(found[0]), text)
    return text.replace(mark, ""), True


def _marked(chat: ChatRequest, mark: str, texts: frozenset[str], in_answers: frozenset[str]) -> ChatRequest:
    """The model's own turns keep the tags that it can write, such as </think>."""
    starts, own = (re.compile(f"(?={pattern_of(these)}).", re.DOTALL) for these in (texts, in_answers))
    try:
        messages = [_mark(one, own if one["role"] == "assistant" else starts, mark) for one in chat.messages]
        return replace(chat, messages=messages, variables=_mark(chat.variables, starts, mark))
    except RecursionError:
        raise InputError("a message or a variable of the template is nested too deeply") from None


def _mark(value: Any, starts: re.Pattern[str], mark: str) -> Any:
    if isinstance(value, str):
        return starts.sub(lambda found: found[0] + mark, value)
    if isinstance(value, Mapping):
        return {_mark(key, starts, mark): _mark(item, starts, mark) for key, item in value.items()}
    return [_mark(item, starts, mark) for item in value] if isinstance(value, list | tuple) else value
