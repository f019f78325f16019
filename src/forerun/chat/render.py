"""From a request to the text of its prompts and its grammar. This needs no tokenizer, so another process can do it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forerun.chat import tools
from forerun.chat.request import ChatRequest, GenerationRequest, Prompt
from forerun.chat.schema import json_rule
from forerun.chat.template import ChatTemplate, plain_messages
from forerun.config import GenerationConfig
from forerun.errors import ForerunError, InputError
from forerun.text.special import SpecialTokens, pattern_of

_SAMPLE_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class ChatText(NamedTuple):
    text: str
    aliased: bool  # whether the template's special tokens stand there as their aliases


RenderedPrompt = str | list[int] | ChatText


@dataclass(frozen=True)
class RenderedRequest:
    prompts: Sequence[RenderedPrompt]
    predictions: Sequence[str | None]
    config: GenerationConfig
    n: int
    grammar: str | None  # in llguidance's Lark
    calls_tools: bool


class Renderer:
    """Only the template makes special tokens. In a message, a tool or a variable they are text."""

    def __init__(self, template: ChatTemplate, special: SpecialTokens, end_ids: set[int], parse_special: bool) -> None:
        self._template, self._special = template, special
        tags = special.ids.keys() - special.control
        self.tags = {tag: special.ids[tag] for tag in sorted(tags) if special.ids[tag] not in end_ids}
        # Some tokenizers do not mark the tags between turns as special.
        sample = ""
        with suppress(ForerunError):
            sample = template.render(_SAMPLE_CHAT, finished=True) if tags else ""
        self._protected = frozenset(() if parse_special else special.control | {tag for tag in tags if tag in sample})

    def render(self, request: GenerationRequest) -> RenderedRequest:
        grammar = self.grammar(request, self.tags)
        if grammar and request.config.ignore_eos:
            raise InputError("ignore_eos does not go with a schema or tools, whose answers must end")
        prompts = [self.prompt(prompt) for prompt in request.prompts]
        predictions = request.predictions or [None] * len(prompts)
        return RenderedRequest(prompts, predictions, request.config, request.n, grammar, bool(request.tools))

    def grammar(self, request: GenerationRequest, tags: Mapping[str, int]) -> str | None:
        if use := request.tools:
            return tools.grammar(use, request.schema, tags)
        return None if request.schema is None else f"start: {json_rule(request.schema)}"

    def prompt(self, prompt: Prompt) -> RenderedPrompt:
        if not isinstance(prompt, ChatRequest):
            return prompt
        chat = tools.for_template(
            replace(prompt, messages=plain_messages(prompt.messages)), self._template.source or ""
        )
        # Digits go through any filter of a template unchanged. Put after a token's first character, they disarm it.
        mark, special = str(secrets.randbits(96)), self._special
        starts = re.compile(f"(?={pattern_of(self._protected)}).", re.DOTALL)

        def escaped(value: Any) -> Any:
            if isinstance(value, str):
                return starts.sub(rf"\g<0>{mark}", value)
            if isinstance(value, Mapping):
                return {escaped(key): escaped(item) for key, item in value.items()}
            return [escaped(item) for item in value] if isinstance(value, list | tuple) else value

        try:
            chat = replace(chat, messages=escaped(chat.messages), variables=escaped(chat.variables))
        except RecursionError:
            raise InputError("a message or a variable of the template is nested too deeply") from None
        text = self._template.render(chat.messages, finished=chat.finished, variables=chat.variables)
        if mark not in text and not (special.normalized and self._protected):
            return ChatText(text, aliased=False)
        text = re.sub(f"{pattern_of(frozenset(special.ids))}(?!{mark})", lambda found: special.alias(found[0]), text)
        return ChatText(text.replace(mark, ""), aliased=True)
