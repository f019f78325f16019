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

MAX_GRAMMAR_CHARACTERS = 2**20
_SAMPLE_ROLES = ("user assistant user", "system user", "user assistant tool")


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


def end_of_turn(template: ChatTemplate, special: SpecialTokens) -> set[int]:
    """The special token with which the template ends an answer, if any. Some models' configs do not name it."""
    answer = str(secrets.randbits(96))
    with suppress(ForerunError):
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
        rest = template.render(messages, finished=True).partition(answer)[2].lstrip()
        if found := max(filter(rest.startswith, special.control), key=len, default=None):
            return {special.ids[found]}
    return set()


class Renderer:
    """Only the template makes special tokens. In a message, a tool or a variable they are text."""

    def __init__(
        self,
        template: ChatTemplate,
        special: SpecialTokens,
        end_ids: set[int],
        parse_special: bool,
        advice: Mapping[str, Any] = {},
    ) -> None:
        """`advice` gives the sampling options that a request leaves unset."""
        self._template, self._special, self._advice = template, special, advice
        tags = special.ids.keys() - special.control
        self.tags = {tag: special.ids[tag] for tag in sorted(tags) if special.ids[tag] not in end_ids}
        # Some tokenizers do not mark the tags between turns as special, so the template is asked which they are.
        samples = ""
        for roles in _SAMPLE_ROLES if tags else ():
            with suppress(ForerunError):
                samples += template.render([{"role": role, "content": "a"} for role in roles.split()], finished=True)
        self._protected = frozenset(() if parse_special else special.control | {tag for tag in tags if tag in samples})

    def render(self, request: GenerationRequest) -> RenderedRequest:
        grammar = self.grammar(request, self.tags)
        if grammar and request.config.ignore_eos:
            raise InputError("ignore_eos does not go with a schema or tools, whose answers must end")
        prompts = [self.prompt(prompt) for prompt in request.prompts]
        predictions = request.predictions or [None] * len(prompts)
        config = replace(request.config, **{name: self._advice[name] for name in request.unset if name in self._advice})
        return RenderedRequest(prompts, predictions, config, request.n, grammar, bool(request.tools))

    def grammar(self, request: GenerationRequest, tags: Mapping[str, int]) -> str | None:
        if use := request.tools:
            lark = tools.grammar(use, request.schema, tags)
        elif request.schema is not None:
            lark = f"start: {json_rule(request.schema)}"
        else:
            return None
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(f"the schemas together have {len(lark)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
        return lark

    def prompt(self, prompt: Prompt) -> RenderedPrompt:
        if not isinstance(prompt, ChatRequest):
            return prompt
        chat = tools.for_template(
            replace(prompt, messages=plain_messages(prompt.messages)), self._template.source or ""
        )
        # Digits go through any filter of a template unchanged. Put after a token's first character, they disarm it.
        mark, special, protected = str(secrets.randbits(96)), self._special, self._protected
        text = self._marked(chat, mark, protected, protected & special.control)
        # A template that edits or joins texts could assemble a token from pieces. It shows as one more than there is
        # with every first character disarmed, which is not done at once, as templates look for such text as </think>.
        firsts, armed = frozenset(token[0] for token in protected), re.compile(f"{pattern_of(protected)}(?!{mark})")
        strict = self._marked(chat, mark, firsts, firsts)
        if len(armed.findall(text)) > len(armed.findall(strict)):
            text = strict
        if mark not in text and not (special.normalized and protected):
            return ChatText(text, aliased=False)
        text = re.sub(f"{pattern_of(frozenset(special.ids))}(?!{mark})", lambda found: special.alias(found[0]), text)
        return ChatText(text.replace(mark, ""), aliased=True)

    def _marked(self, chat: ChatRequest, mark: str, texts: frozenset[str], in_answers: frozenset[str]) -> str:
        """The model's own turns keep the tags that it can write, such as </think>."""
        starts, own = (re.compile(f"(?={pattern_of(these)}).", re.DOTALL) for these in (texts, in_answers))
        try:
            messages = [_mark(one, own if one["role"] == "assistant" else starts, mark) for one in chat.messages]
            variables = _mark(chat.variables, starts, mark)
        except RecursionError:
            raise InputError("a message or a variable of the template is nested too deeply") from None
        return self._template.render(messages, finished=chat.finished, variables=variables)


def _mark(value: Any, starts: re.Pattern[str], mark: str) -> Any:
    if isinstance(value, str):
        return starts.sub(lambda found: found[0] + mark, value)
    if isinstance(value, Mapping):
        return {_mark(key, starts, mark): _mark(item, starts, mark) for key, item in value.items()}
    return [_mark(item, starts, mark) for item in value] if isinstance(value, list | tuple) else value
