"""From a request to the text of its prompts and its grammar. This needs no tokenizer, so another process can do it."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from forerun.chat.answer_form import AnswerForm
from forerun.chat.conversation import ConversationFitter, Fit
from forerun.chat.defaults import Defaults
from forerun.chat.guard import guarded, new_mark, protected_tokens
from forerun.chat.infill import infill_text, infill_tokens
from forerun.chat.request import ChatRequest, GenerationRequest, Infill, Prompt, Spliced, Tool, ToolUse
from forerun.chat.respelling import respellings
from forerun.chat.rules import Rules
from forerun.chat.schema import arguments_of
from forerun.chat.template import ChatTemplate, TemplateError, plain_messages
from forerun.chat.thinking import THINK, Start, start_after, thinking_for, thought_tags
from forerun.chat.tool_formats import format_of
from forerun.chat.tool_schema import loosened
from forerun.chat.values import answer_rule
from forerun.config import GenerationConfig
from forerun.errors import ForerunError, InputError
from forerun.text.special import SpecialTokens

if TYPE_CHECKING:
    from forerun.text.tokenizer import Tokenizer


class ChatText(NamedTuple):
    text: str
    aliased: bool  # whether the template's special tokens stand there as their aliases
    form: AnswerForm | None = None  # of the answer; None where a raw prompt is continued
    respellings: str = ""
    after: Sequence[int] = ()  # as in a ChatRequest


RenderedPrompt = str | list[int] | Spliced | ChatText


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


def tokens_of(prompt: RenderedPrompt, tokenizer: "Tokenizer") -> list[int]:
    if isinstance(prompt, Spliced):
        return [
            token
            for at, part in enumerate(prompt.parts)
            for token in (
                [part] if isinstance(part, int) else (tokenizer.encode if at else tokenizer.encode_prompt)(part)
            )
        ]
    if isinstance(prompt, ChatText) and prompt.after:
        return [*prompt.after, *tokenizer.encode(prompt.text, aliased=prompt.aliased)]
    if isinstance(prompt, ChatText):
        return tokenizer.encode_prompt(prompt.text, is_chat=bool(prompt.form), aliased=prompt.aliased)
    return tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt


def end_tokens(template: ChatTemplate, special: SpecialTokens) -> set[int]:
    """Those with which the template ends an answer or its tool calls. Some models' configs do not name them."""
    form, answer = format_of(template.source or ""), new_mark()
    ends = list(form.end_tokens if form else ())
    with suppress(ForerunError):
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
        rest = template.render(messages, finished=True).partition(answer)[2].lstrip()
        ends.append(max(filter(rest.startswith, special.control), key=len, default=""))
    return {special.ids[end] for end in ends if end in special.ids}


class Renderer:
    def __init__(
        self,
        template: ChatTemplate,
        special: SpecialTokens,
        end_ids: set[int],
        parse_special: bool,
        defaults: Defaults | None = None,
    ) -> None:
        self._template, self._special, self._defaults = template, special, defaults or Defaults()
        self._fitter, source = ConversationFitter(template), template.source or ""
        self.thought, self.infill = thought_tags(source, special.ids), infill_tokens(special)
        tags, thought = special.ids.keys() - special.control, "".join((self.thought or THINK)[:2])
        protected = protected_tokens(template, special, self._fitter.format.delimiters)
        self._protected = frozenset[str]() if parse_special else protected
        self._markers = {name: special.ids[name] for name in special.ids if name in thought + self._fitter.format.marks}
        # Such as Gemma's <table>. They mean nothing to the template, so a grammar takes them for their text.
        self.plain_tags = frozenset(
            tag for tag in tags - protected - set(self._markers) if special.ids[tag] not in end_ids
        )
        self._tags = {
            tag: special.ids[tag] for tag in sorted(tags - self.plain_tags) if special.ids[tag] not in end_ids
        }
        if self._fitter.teaches:  # its instructions are a message, in which a control token is text
            self._markers = {name: at for name, at in self._markers.items() if name in tags or name in thought}

    def render(self, request: GenerationRequest, *, with_grammars: bool = True) -> RenderedRequest:
        """A tool that is not strict, and of whose schema no grammar can be made, is held only to its outline."""
        if not (with_grammars and request.tools and any(not tool.strict for tool in request.tools.callable)):
            return self._rendered(request, with_grammars)
        with suppress(InputError):
            return with_grammars_tried(self._rendered(request, with_grammars=True))
        faulty = [tool for tool in request.tools.callable if not (tool.strict or self._can_hold(tool))]
        loose = {tool.name for tool in faulty or request.tools.callable if not tool.strict}
        rendered = self._rendered(replace(request, prompts=[_loosened(one, loose) for one in request.prompts]), True)
        return replace(rendered, unused=[*rendered.unused, "schema.parameters"])

    def _can_hold(self, tool: Tool) -> bool:
        from forerun.chat.grammar import try_grammar  # slow to import

        with suppress(InputError):
            rules = Rules(self._markers, self._tags)
            try_grammar(rules.lark(self._fitter.format.call_rule(rules, tool)))
            return True
        return False

    def _rendered(self, request: GenerationRequest, with_grammars: bool) -> RenderedRequest:
        config = self._defaults.config(request)
        chats = any(isinstance(prompt, ChatRequest) for prompt in request.prompts)
        variables, budget = thinking_for(config, self._template.source or "", self._fitter.efforts)
        thinks = chats and bool(self.thought)
        switches = chats and any(name in (self._template.source or "") for name in variables if name != "thinking")
        unused = ["thinking"] if variables.get("thinking") and not (thinks or switches) else []
        config = replace(config, thinking_budget=budget if thinks else None)
        free = request.schema is None and request.grammar is None
        prompts = [self.prompt(prompt, variables, config.think is False, free) for prompt in request.prompts]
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
            if not self.infill:
                raise InputError("this model has no fill-in-the-middle tokens, so it cannot write up to a suffix")
            return ChatText(infill_text(prompt, self.infill, self._special), True)
        if not isinstance(prompt, ChatRequest):
            return prompt
        messages, special = self._defaults.messages(plain_messages(prompt.messages)), self._special
        chat = replace(prompt, messages=messages, variables={**variables, **prompt.variables})
        text, aliased = (
            self._further_text(replace(chat, messages=prompt.messages)) if chat.after else self._chat_text(chat)
        )
        shown, tags = special.without_aliases(text) if aliased else text, self.thought or THINK
        start = start_after(shown, messages[-1]["content"] if chat.continues else None, tags)
        if start is Start.IN_THOUGHT and no_thought:
            closing = special.alias(tags.closing) if aliased and tags.closing in special.ids else tags.closing
            text, start = text + tags.lead * (not text.endswith(tags.lead)) + closing, Start.AFTER_THOUGHT
        tools, tool_format = replace(chat.tools or ToolUse(), text_is_free=free), self._fitter.format
        in_json = not free or (bool(tools.callable) and tool_format.escapes_strings)
        others = respellings(messages, shown, in_json=in_json) if chat.tools else ""
        return ChatText(
            text, aliased, AnswerForm(start, self.thought, tool_format, tools, self._markers), others, chat.after
        )

    def _chat_text(self, chat: ChatRequest) -> tuple[str, bool]:
        fitter, errors = self._fitter, []
        for fit in Fit:
            fitted = fitter.fitted(chat, fit)
            try:
                return guarded(fitted, fitter.render, self._special, self._protected)
            except TemplateError as error:
                errors.append(error)
        raise errors[0]

    def _further_text(self, chat: ChatRequest) -> tuple[str, bool]:
        """What follows the text of an earlier answer."""
        earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": (mark := new_mark())}]
        text, aliased = self._chat_text(replace(chat, messages=[*earlier, *chat.messages]))
        return text.rpartition(mark)[2], aliased


def with_grammars_tried(request: RenderedRequest) -> RenderedRequest:
    from forerun.chat.grammar import try_grammar  # slow to import

    for lark in set(filter(None, request.grammars)):
        try_grammar(lark)
    return request


def _loosened(prompt: Prompt, names: Collection[str]) -> Prompt:
    """The model is still shown their whole schemas."""
    if not (isinstance(prompt, ChatRequest) and prompt.tools):
        return prompt
    offered = [
        tool._replace(parameters=loosened(arguments_of(tool))) if tool.name in names else tool
        for tool in prompt.tools.offered
    ]
    return replace(prompt, tools=replace(prompt.tools, offered=offered))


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
