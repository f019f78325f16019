"""Seeded damage to each protocol's bodies and to their schemas. It may be refused, but nothing else may be raised."""

import contextlib
import copy
import json
import os
import random

import pytest
from support.chats import Chat, write_family
from support.servers import user
from support.turns import FUNCTION

from forerun import ForerunError
from forerun.chat.infill import InfillTokens
from forerun.server.call import Call
from forerun.server.errors import ApiError
from forerun.server.prepare import conversation_of, prepare
from forerun.server.protocols import anthropic_request, chat_request, llama, ollama_request, responses_request

ROUNDS = int(os.environ.get("FORERUN_FUZZ_ROUNDS", 40))
JUNK = [None, -1, 0, 10**30, 1.5, "", "x", "#", "object", [], [[]], [-5], ["string", 1], {}, {"a": []}, True, False]
PROPERTIES = {
    "a": {"type": "string", "pattern": "^a", "minLength": 1, "maxLength": 3},
    "b": {"type": "array", "items": {"$ref": "#/$defs/c"}, "minItems": 1, "maxItems": 2},
    "d": {"anyOf": [{"enum": ["x", 1]}, {"type": ["integer", "null"]}, {"const": {"k": [1]}}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["a"], "additionalProperties": {"type": "boolean"}}
SCHEMA["$defs"] = {"c": {"oneOf": [{"type": "object", "properties": {"e": {"$ref": "#"}}}, {"type": "number"}]}}
TOOL = FUNCTION | {"parameters": SCHEMA, "strict": False}
OPTIONS = {"stop": ["a"], "logit_bias": {"1": 1}, "top_k": 1, "seed": 1, "think": "low", "n_predict": 3}
CALL = {"id": "c", "function": {"name": "weather", "arguments": {"a": "b"}}}
TURNS = [*user("a"), {"role": "assistant", "content": "b", "tool_calls": [CALL]}, {"role": "tool", "content": "c"}]
USED = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "c", "name": "weather", "input": {}}]
ITEMS = [{"type": "function_call", "call_id": "c", "name": "weather"}, {"type": "function_call_output", "output": "c"}]
BODIES = {
    chat_request.parse_chat: {"messages": TURNS, "tools": [{"function": TOOL}], "tool_choice": {"type": "any"}}
    | OPTIONS,
    chat_request.parse_completion: {"prompt": ["a"], "suffix": "b", "structured_outputs": {"json": SCHEMA}} | OPTIONS,
    responses_request.parse_response: {
        "input": [*user([{"type": "input_text", "text": "a"}]), *ITEMS],
        "tools": [{"type": "function", **TOOL}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
    },
    anthropic_request.parse_messages: {
        "messages": [
            *user("a"),
            {"role": "assistant", "content": USED},
            *user([{"type": "tool_result", "content": "c"}]),
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 5},
    },
    ollama_request.parse_chat: {"messages": TURNS, "tools": [{"function": TOOL}], "options": OPTIONS, "format": "json"},
    llama.parse_infill: {
        "input_prefix": "a",
        "input_suffix": "b",
        "input_extra": [{"text": "c"}],
        "grammar": 'root ::= "a"',
    },
}


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("family", ["qwen3", "qwen3-coder", "llama3", "nemo", "gpt-oss", "gemma4"])
def test_a_damaged_body_is_answered_or_refused(tmp_path, family):
    renderer, rng, prepared = Chat(write_family(tmp_path, family)).model.renderer, random.Random(family), 0
    renderer.infill = InfillTokens("<s>", "<s>", "<s>")
    for parse, whole in BODIES.items():
        prepare(Call(parse, json.dumps(whole).encode(), None), renderer)
        for _ in range(ROUNDS):
            container, key = rng.choice(list(places(body := copy.deepcopy(whole))))
            container[key] = rng.choice(JUNK)
            call = Call(parse, json.dumps(body).encode(), None)
            with contextlib.suppress(ApiError, ForerunError):
                prepared += bool(prepare(call, renderer) and conversation_of(call))
    assert prepared > ROUNDS
