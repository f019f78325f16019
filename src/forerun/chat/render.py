"""From a request to the text of its prompts and its grammar. This needs no tokenizer, so another process can do it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from forerun.chat.answer_form import AnswerForm
from forerun.chat.conversation import ConversationFitter
from forerun.chat.infill import infill_text, infill_tokens
from forerun.chat.request import ChatRequest, GenerationRequest, Infill, Prompt, ToolUse
from forerun.chat.respelling import respellings
from forerun.chat.rules import Rules
from forerun.chat.template import ChatTemplate, plain_messages
from forerun.chat.thinking import THINK, TOKENS_FOR_EFFORT, Start, start_after, thought_tags
from forerun.chat.tool_formats import HERMES, format_of
from forerun.chat.values import answer_rule
from forerun.config import GenerationConfig
from forerun.errors import ForerunError, InputError, ModelError
from forerun.text.special import SpecialTokens, pattern_of

_SAMPLE_ROLES = ("user assistant user", "system user", "user assistant tool")
_THREE_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss's


class ChatText(NamedTuple):
    text: str
    aliased: bool  # whether the template's special tokens stand there as their aliases
    form: AnswerForm | None = None  # of the answer; None where a raw prompt is continued
    respellings: str = ""


RenderedPrompt = str | list[int] | ChatText


@dataclass(frozen=True)
class RenderedRequest:
    prompts: Sequence[RenderedPrompt]
    predictions: Sequence[str | None]
    grammars: Sequence[str | None]  # in llguidance's Lark
    config: GenerationConfig
    n: int
    scores_prompt: bool
    prompt_only: bool
    reports_progress: bool
    unused: Sequence[str]  # the names of what was asked for and cannot be done with this model


def end_tokens(template: ChatTemplate, special: SpecialTokens) -> set[int]:
    """Those with which the template ends an answer or its tool calls. Some models' configs do not name them."""
    form, answer = format_of(template.source or ""), str(secrets.randbits(96))
    ends = list(form.end_tokens if form else ())
    with suppress(ForerunError):
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
        rest = template.render(messages, finished=True).partition(answer)[2].lstrip()
        ends.append(max(filter(rest.startswith, special.control), key=len, default=""))
    return {special.ids[end] for end in ends if end in special.ids}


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
        """`advice` gives the options that a request leaves unset."""
        self._template, self._special, self._advice = template, special, advice
        self._fitter, source = ConversationFitter(template), template.source or ""
        self.thought, self.infill = thought_tags(source, special.ids), infill_tokens(special)
        tags, thought = special.ids.keys() - special.control, "".join((self.thought or THINK)[:2])
        self._tags = {tag: special.ids[tag] for tag in sorted(tags) if special.ids[tag] not in end_ids}
        # Some tokenizers do not mark the tags between turns as special, so the template is asked which they are.
        samples = ""
        for roles in _SAMPLE_ROLES if tags else ():
            with suppress(ForerunError):
                samples += template.render([{"role": role, "content": "a"} for role in roles.split()], finished=True)
        samples += "".join(self._fitter.format.delimiters)
        self._protected = frozenset(() if parse_special else special.control | {tag for tag in tags if tag in samples})
        self._markers = {name: special.ids[name] for name in special.ids if name in thought + self._fitter.format.marks}
        if self._fitter.teaches:  # its instructions are a message, in which a control token is text
            self._markers = {name: at for name, at in self._markers.items() if name in tags or name in thought}

    def render(self, request: GenerationRequest, *, with_grammars: bool = True) -> RenderedRequest:
        config = replace(request.config, **{name: self._advice[name] for name in request.unset if name in self._advice})
        config, variables, unused = self._thinking(config, any(isinstance(one, ChatRequest) for one in request.prompts))
        free = request.schema is None and request.grammar is None
        prompts = [self.prompt(prompt, variables, config.think is False, free) for prompt in request.prompts]
        if not self.infill and any(isinstance(prompt, Infill) for prompt in request.prompts):
            unused.append("suffix")
        if request.constrained and config.ignore_eos:  # a grammar's answer must end
            config, unused = replace(config, ignore_eos=False), [*unused, "ignore_eos"]
        grammars: list[str | None] = [None] * len(prompts)
        for at, prompt in enumerate(prompts if request.constrained and with_grammars else ()):
            same = at and _form_of(prompt) == _form_of(prompts[at - 1])
            rules = Rules(self._markers, self._tags)
            grammars[at] = grammars[at - 1] if same else _grammar(rules, request, _form_of(prompt))
            unused += (f"schema.{keyword}" for keyword in sorted(rules.unenforced))
        predictions = request.predictions or [None] * len(prompts)
        return RenderedRequest(
            prompts,
            predictions,
            grammars,
            config,
            request.n,
            request.scores_prompt,
            request.prompt_only,
            request.reports_progress,
            unused,
        )

    def prompt(
        self, prompt: Prompt, variables: Mapping[str, Any] = {}, no_thought: bool = False, free: bool = True
    ) -> RenderedPrompt:
        """The request's own variables come before `variables`. `free` says that no grammar holds the text."""
        if isinstance(prompt, Infill):
            return ChatText(infill_text(prompt, self.infill, self._special), True) if self.infill else prompt.prefix
        if not isinstance(prompt, ChatRequest):
            return prompt
        chat, mark, fitter = replace(prompt, variables={**variables, **prompt.variables}), _new_mark(), self._fitter
        try:
            text = self._guarded(fitted := fitter.fitted(chat), mark)
        except ModelError:  # some templates fail on a schema that they did not foresee
            if fitter.teaches or fitter.format is not HERMES or not chat.tools:
                raise
            text = self._guarded(fitted := fitter.fitted(chat, teach=True), mark)
        tags, continued = self.thought or THINK, fitted.messages[-1]["content"] if chat.continues else None
        if (start := start_after(text, continued, tags)) is Start.IN_THOUGHT and no_thought:
            text, start = tags.close(text), Start.AFTER_THOUGHT
        tools = replace(chat.tools or ToolUse(), text_is_free=free)
        form, special = AnswerForm(start, self.thought, fitter.format, tools, self._markers), self._special
        others = ""
        if chat.tools:
            in_json = not free or (bool(tools.callable) and fitter.format.escapes_strings)
            others = respellings(plain_messages(chat.messages), text.replace(mark, ""), in_json=in_json)
        if mark not in text and not (special.normalized and self._protected):
            return ChatText(text, False, form, others)
        text = re.sub(f"{pattern_of(frozenset(special.ids))}(?!{mark})", lambda found: special.alias(found[0]), text)
        return ChatText(text.replace(mark, ""), True, form, others)

    def _thinking(self, config: GenerationConfig, chats: bool) -> tuple[GenerationConfig, dict[str, Any], list[str]]:
        """The config with the budget that it comes to, the template's variables, and the options that go unused."""
        source, effort, budget = self._template.source or "", config.reasoning_effort, config.thinking_budget
        think = True if config.think is None and (effort or budget) else config.think
        variables: dict[str, Any] = {} if think is None else {"enable_thinking": think, "thinking": think}
        knows_efforts = "reasoning_effort" in source
        if knows_efforts and effort:
            has_list = re.search("[\"']high[\"']", source)  # and then refuses what is not in it
            variables["reasoning_effort"] = effort if has_list else _THREE_EFFORTS.get(effort, effort)
        if think is False:
            budget = 0
            if knows_efforts and "enable_thinking" not in source:
                variables["reasoning_effort"] = "low"
        elif effort and budget is None and not knows_efforts:
            budget = TOKENS_FOR_EFFORT.get(effort)
        if self.thought and chats:
            return replace(config, thinking_budget=budget), variables, []
        unused = ["thinking"] * bool(think and not (chats and (knows_efforts or "enable_thinking" in source)))
        return replace(config, thinking_budget=None), variables, unused

    def _guarded(self, chat: ChatRequest, mark: str) -> str:
        """With the mark after the first character of each special token that a message spells, which disarms it."""
        protected = self._protected
        text = self._marked(chat, mark, protected, protected & self._special.control)
        # A template that edits or joins texts could assemble a token from pieces. It shows as one more than there is
        # with every first character disarmed, which is not done at once, as templates look for such text as </think>.
        firsts, armed = frozenset(token[0] for token in protected), re.compile(f"{pattern_of(protected)}(?!{mark})")
        strict = self._marked(chat, mark, firsts, firsts)
        return strict if len(armed.findall(text)) > len(armed.findall(strict)) else text

    def _marked(self, chat: ChatRequest, mark: str, texts: frozenset[str], in_answers: frozenset[str]) -> str:
        """The model's own turns keep the tags that it can write, such as </think>."""
        starts, own = (re.compile(f"(?={pattern_of(these)}).", re.DOTALL) for these in (texts, in_answers))
        try:
            messages = [_mark(one, own if one["role"] == "assistant" else starts, mark) for one in chat.messages]
            variables = _mark(chat.variables, starts, mark)
        except RecursionError:
            raise InputError("a message or a variable of the template is nested too deeply") from None
        if not chat.continues:
            return self._template.render(self._fitter.shaped(messages), finished=chat.finished, variables=variables)
        messages[-1]["content"] += (end := _new_mark())
        text = self._template.render(self._fitter.shaped(messages), finished=True, variables=variables)
        if end not in text:
            raise InputError("the model's chat template does not show the last message, so it cannot be continued")
        return text[: text.rindex(end)]


def _new_mark() -> str:
    """Digits go through any filter of a template unchanged."""
    return str(secrets.randbits(96))


def _form_of(prompt: RenderedPrompt) -> AnswerForm | None:
    return prompt.form if isinstance(prompt, ChatText) else None


def _grammar(rules: Rules, request: GenerationRequest, form: AnswerForm | None) -> str:
    content = None
    if request.schema is not None:
        content = answer_rule(rules, request.schema, strict=request.strict_schema)
    elif request.grammar is not None:
        from forerun.chat.grammar import as_lark  # slow to import

        content = rules.rule(f"%lark {{\n{as_lark(request.grammar)}\n}}")
    return rules.lark(form.rule(rules, content) if form else str(content))


def _mark(value: Any, starts: re.Pattern[str], mark: str) -> Any:
    if isinstance(value, str):
        return starts.sub(lambda found: found[0] + mark, value)
    if isinstance(value, Mapping):
        return {_mark(key, starts, mark): _mark(item, starts, mark) for key, item in value.items()}
    return [_mark(item, starts, mark) for item in value] if isinstance(value, list | tuple) else value
