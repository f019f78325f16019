"""From a prompt and its options to a request, and from the ends of its choices to an Output."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from forerun.api.schemas import parser_of, read_format, read_tool
from forerun.chat.events import Finished, Output, ToolCall
from forerun.chat.request import (
    MAX_CHOICES,
    ChatRequest,
    GenerationRequest,
    Infill,
    Message,
    Prompt,
    ToolUse,
    WrittenCall,
)
from forerun.chat.tools import MAX_TOOLS, earlier_call, offer
from forerun.config import GenerationConfig
from forerun.errors import InputError, check_integer

_OF_CHATS = ("tools", "tool_choice", "chat_template_kwargs", "continue_final_message")
_KINDS: dict[str, type] = {"prediction": str, "grammar": str, "suffix": str, "chat_template_kwargs": Mapping}


def request_of(prompt: object, options: Mapping[str, Any]) -> GenerationRequest:
    given = {name: value for name, value in options.items() if value is not None}
    for name, kind in _KINDS.items():
        if given.get(name) is not None and not isinstance(given[name], kind):
            raise InputError(
                f"{name} must be a {'string' if kind is str else 'dict'}, not {type(given[name]).__name__}"
            )
    check_integer("n", given.setdefault("n", 1), 1, MAX_CHOICES)
    schema, strict = read_format(given.get("response_format"))
    if schema is not None and given.get("grammar"):
        raise InputError("give response_format or grammar, not both")
    scores_prompt = bool(given.get("prompt_logprobs"))
    if scores_prompt:
        given["logprobs"] = given.get("logprobs") or 0
    if prompt_only := scores_prompt and given.get("max_tokens") == 0:
        given["max_tokens"] = None
    return GenerationRequest(
        prompts=[prompt_of(prompt, given)],
        options=GenerationConfig.given_in(given),
        n=given["n"],
        schema=schema,
        strict_schema=strict,
        grammar=given.get("grammar") or None,
        scores_prompt=scores_prompt,
        prompt_only=prompt_only,
        predictions=[given.get("prediction")],
    )


def prompt_of(prompt: Any, given: Mapping[str, Any]) -> Prompt:
    prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    is_ids = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)
    if given.get("suffix") and not isinstance(prompt, str):
        raise InputError("suffix goes with a prompt that is a string")
    if not (is_ids or isinstance(prompt, str)):
        return _chat(prompt, given)
    for name in filter(given.get, _OF_CHATS):
        raise InputError(f"{name} needs a list of messages as the prompt")
    if not is_ids:
        return Infill(prompt, given["suffix"]) if given.get("suffix") else str(prompt)
    if not all(isinstance(token, Integral) and not isinstance(token, bool) for token in prompt):
        raise InputError("a prompt of token ids must hold only whole numbers")
    return list(map(int, prompt))


def _chat(messages: Any, given: Mapping[str, Any]) -> ChatRequest:
    continues, opens_a_turn = bool(given.get("continue_final_message")), given.get("add_generation_prompt")
    if continues and opens_a_turn:
        raise InputError("add_generation_prompt and continue_final_message cannot both be true")
    tools = _tools(given)
    if tools and isinstance(messages, Sequence):
        messages = list(map(_with_calls_as_text, messages))
    return ChatRequest(messages, tools, given.get("chat_template_kwargs") or {}, opens_a_turn is False, continues)


def _tools(given: Mapping[str, Any]) -> ToolUse | None:
    tools, choice = given.get("tools"), given.get("tool_choice") or "auto"
    if tools is None and choice in ("auto", "none"):
        return None
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
        raise InputError(f"tools must be a list of at most {MAX_TOOLS}")
    offered, parallel = list(map(read_tool, tools or ())), given.get("parallel_tool_calls", True)
    match choice:
        case "auto" | "none" | "required":
            return offer(offered, choice, parallel=parallel)
        case str(name) | {"function": {"name": str(name)}}:
            return offer(offered, "required", [name], parallel=False)
        case [*names] if all(isinstance(name, str) for name in names):
            return offer(offered, "required", names, parallel)
    raise InputError('tool_choice must be "auto", "none", "required", a tool\'s name, or a list of names')


def _with_calls_as_text(message: Message) -> Message:
    if not isinstance(message, Mapping) or "tool_calls" not in message:
        return message
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    try:
        calls = [
            earlier_call(call.get("id", ""), str(call["function"]["name"]), call["function"].get("arguments", ""))
            for call in message["tool_calls"] or ()
        ]
    except (TypeError, KeyError, AttributeError, ValueError):
        raise InputError("each of a message's tool_calls needs a function, with a name and arguments in JSON") from None
    return rest | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})


def tool_call_of(call: WrittenCall) -> ToolCall:
    return ToolCall.of(f"call_{secrets.token_hex(8)}", call)


def output_of(ends: Sequence[Finished], response_format: object) -> Output:
    """The first choice's, which holds the others."""
    first, *others = (
        replace(
            end.output,
            text=end.output.text + end.cut_off,
            tool_calls=list(map(tool_call_of, end.tool_calls)),
            prompt_logprobs=list(end.prompt_logprobs) or None,
        )
        for end in ends
    )
    parse = parser_of(response_format)
    return first._attach(parse, [other._attach(parse) for other in others])
