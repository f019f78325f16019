"""Tool calls in each model's own form, on its real template."""

import json
import random

import jsonschema
import pytest
from support.chats import VOCABULARIES, tool
from support.tool_calls import WRITERS, as_hermes, as_json, as_minicpm, as_xml

TEXT = 'a "b" \\n {c}: <d>, é😀\n\tdone\n'
ARGUMENTS = {"width": 4.5, "text": TEXT, "on": True, "box": {"b": [1, -2], "a": "x"}, "height": 3}
BOX = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "array", "items": {"type": "integer"}}}}
PROPERTIES = {"height": {"type": "integer"}, "width": {"type": "number"}, "on": {"type": "boolean"}}
PROPERTIES |= {"text": {"type": "string"}, "box": {"$ref": "#/$defs/box"}}
TOOLS = [tool("draw", properties=PROPERTIES, required=["height"], **{"$defs": {"box": BOX}}), tool("draw_all")]


each_family = pytest.mark.parametrize("family", WRITERS)


def plain(family, text):
    return f"<|channel|>final<|message|>{text}" if family == "gpt-oss" else text


@each_family
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_call_is_read_whole_in_any_order_and_streams_as_it_is_written(chats, family, vocabulary):
    chat, write = chats(family, vocabulary), WRITERS[family]
    for choice in "auto", "required":
        assert chat.calls(write("draw", ARGUMENTS), tools=TOOLS, tool_choice=choice) == [("draw", ARGUMENTS)]
        end = chat.events[-1]
        assert (end.output.text, end.output.finish_reason) == ("", "stop")
        assert sum(bool(event.calls) for event in chat.events) > 40
        assert end.output.stats.steps < len(end.output.token_ids) / 2
    assert chat.calls(write("draw_all", {}), tools=TOOLS) == [("draw_all", {})]
    for text in "", ' {"name": "Ann"} <b> [TOOL <tool\n':
        end = chat.answer(plain(family, text), tools=TOOLS)
        assert (end.output.text.lstrip(), end.tool_calls) == (text.lstrip(), [])


@each_family
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_the_grammar_allows_only_sound_calls(chats, family, vocabulary):
    chat, write = chats(family, vocabulary), WRITERS[family]
    good = write("draw", {"height": 1})
    assert chat.allows(good, tools=TOOLS)
    for arguments in {}, {"width": 1}, {"height": "x"}, {"height": 1, "new": 1}, {"height": 1, "box": {"new": 1}}:
        assert not chat.allows(write("draw", arguments), tools=TOOLS), arguments
    twice = write("draw", {"height": 1, "width": 1}).replace("width", "height")
    for text in twice, good[:-1], good + "more", write("draw_all", {"new": 1}):
        assert not chat.allows(text, tools=TOOLS), text
    for text in write("other", {}), plain(family, "text"):
        assert not chat.allows(text, tools=TOOLS, tool_choice="required")
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert [chat.allows(text, tools=TOOLS, tool_choice=only) for text in (good, write("draw_all", {}))] == [False, True]
    either = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    texts = good, plain(family, '{"name": "draw"}'), plain(family, "text")
    assert [chat.allows(text, **either) for text in texts] == [True, True, False]
    assert chat.calls(good, **either) == [("draw", {"height": 1})]
    quoting = as_json({"a": "<tool_call>[TOOL_CALLS]"}) if vocabulary == "text" else "{}"
    assert chat.answer(plain(family, quoting), **either).output.text == quoting


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
@pytest.mark.parametrize("family", sorted(WRITERS.keys() - {"llama3", "gpt-oss"}))
def test_text_and_then_several_calls(chats, family, vocabulary):
    chat, calls = chats(family, vocabulary), [("draw", {"height": 1}), ("draw_all", {})]
    separator = "\n" if WRITERS[family] in (as_hermes, as_xml, as_minicpm) else ""
    script = "Let me.\n\n" + separator.join(WRITERS[family](*call) for call in calls)
    script = script.replace("][TOOL_CALLS][", ", ").replace("]<|tool_call_end|><|tool_call_start|>[", ", ")
    assert chat.calls(script, tools=TOOLS) == calls
    assert chat.events[-1].output.text == "Let me."
    assert not chat.allows(script, tools=TOOLS, parallel_tool_calls=False)


@each_family
def test_a_call_that_is_cut_off_anywhere_is_not_passed_off_as_whole(chats, family):
    chat, script = chats(family), WRITERS[family]("draw", {"text": "é\\", "height": 1})
    ends = [chat.answer(script, tools=TOOLS, max_tokens=count) for count in range(1, len(script))]
    for end in ends:
        assert [json.loads(call.arguments) for call in end.tool_calls] in ([], [{"text": "é\\", "height": 1}])
        assert (end.output.text + end.cut_off).rstrip("\ufffd") in script
        assert not (end.tool_calls and (end.cut_off or end.output.text))
    assert any(end.cut_off for end in ends)
    assert ends[-1].tool_calls


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("llama3", '<|python_tag|>{"name": "draw", "parameters": {"height": 1}}<|eom_id|>more'),
        ("gpt-oss", ' to=functions.draw<|channel|>commentary json<|message|>{"height": 1}<|call|>more'),
        ("gpt-oss", ' to=functions.draw<|channel|>commentary<|message|>{"height": 1}'),
        ("gpt-oss", '<|channel|>commentary to=functions.draw<|constrain|>json<|message|>{"height": 1}'),
        ("gpt-oss", '<|channel|>analysis to=functions.draw code<|message|>{"height": 1}'),
        ("nemo", '[TOOL_CALLS] [{"name": "draw", "arguments": {"height": 1}, "id": "a1B2c3D4e"}]'),
        ("minicpm5", '<function name="draw"><param name="height">1</param></function><|im_end|>more'),
        ("gemma4", "<|tool_call>call:draw{height:1}<tool_call|><|tool_response>more"),
    ],
)
def test_other_spellings_and_end_tokens(chats, family, script):
    chat = chats(family)
    assert chat.calls(script, tools=TOOLS) == [("draw", {"height": 1})]
    tokens = chat.events[-1].output.token_ids
    assert chat.model.tokenizer.core.decode(tokens, skip_special_tokens=False).startswith(script.removesuffix("more"))


def test_gpt_oss_may_think_and_speak_before_its_call(chats):
    script = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>I will."
    end = chats("gpt-oss").answer(f"{script}<|end|><|start|>assistant{WRITERS['gpt-oss']('draw_all', {})}", tools=TOOLS)
    assert (end.output.reasoning, end.output.text, end.tool_calls) == ("Hm.", "I will.", [("draw_all", "{}")])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n  indented </parameter>\n", "\n  indented </parameter>\n"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "nullable", "nullable"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "a"]}, "1", "1"),
        ({"enum": [1, 10]}, "10", 10),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "NaN", "NaN"),
    ],
)
def test_an_xml_value_takes_its_type_from_the_schema(chats, schema, written, value):
    calls = chats("qwen3-coder").calls(as_xml("f", {"a": written}), tools=[tool(properties={"a": schema})])
    assert calls == [("f", {"a": value})]


@pytest.mark.parametrize(
    ("written", "value"),
    [("'it\\'s \"a\"'", 'it\'s "a"'), ("None", None), ("{'k': [True, 'x']}", {"k": [True, "x"]}), ("false", False)],
)
def test_a_pythonic_value_is_spelled_as_in_python_or_in_json(chats, written, value):
    inner = {"type": "array", "items": {"anyOf": [{"type": "boolean"}, {"type": "string"}]}}
    kinds = [{"type": kind} for kind in ("string", "null", "boolean")]
    schema = {"anyOf": [*kinds, {"type": "object", "properties": {"k": inner}}]}
    script = f"<|tool_call_start|>[f(a={written})]<|tool_call_end|>"
    assert chats("lfm2").calls(script, tools=[tool(properties={"a": schema})]) == [("f", {"a": value})]


@each_family
def test_what_cannot_be_enforced_is_left_to_the_model(chats, family):
    properties = {
        "a": {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 3}]},
        "b": {"type": "object", "propertyNames": {"pattern": "^x"}},
        "c": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
        "d": {"type": "string", "format": "path"},
        "e": {"type": "string", "pattern": "^(?!x)"},
        "f": {"$ref": "#/nowhere"},
    }
    arguments = {"f": 1, "e": "y", "d": "/", "c": [1, 2], "b": {"x": [{"y": None}]}, "a": "long enough"}
    assert chats(family).calls(WRITERS[family]("f", arguments), tools=[tool(properties=properties)]) == [
        ("f", arguments)
    ]


@each_family
def test_more_properties_than_a_rule_s_parameter_has_bits(chats, family):
    names = [f"p{number}" for number in range(70)]
    properties, write = dict.fromkeys(names, {"type": "integer"}), WRITERS[family]  # noqa: RUF024
    assert chats(family).allows(write("f", {"p69": 1, "p0": 1}), tools=[tool(properties=properties)])
    every = [tool(properties=properties, required=names)]
    assert [chats(family).allows(write("f", dict.fromkeys(some, 1)), tools=every) for some in (names, names[1:])] == [
        True,
        False,
    ]


def random_node(rng, depth=0):
    leaves = [
        {"type": "string", "maxLength": 3},
        {"type": "string", "pattern": "^[a-c]{2}$"},
        {"type": "integer", "minimum": 3, "maximum": 40},
        {"type": ["boolean", "null"]},
        {"enum": ["", "a,b", "a"]},
        {"const": {"k": ["v", 1]}},
    ]
    if depth and (depth > 2 or rng.random() < 0.5):
        return rng.choice(leaves)
    if depth and rng.random() < 0.3:
        return {"type": "array", "items": random_node(rng, depth + 1), "minItems": rng.randrange(2), "maxItems": 2}
    if depth and rng.random() < 0.3:
        return {"anyOf": [random_node(rng, 3), {"type": "null"}]}
    names = rng.sample(["a", "ab", "b c", "d:e", "é"], rng.randint(1, 3))
    properties = {name: random_node(rng, depth + 1) for name in names}
    return {"type": "object", "properties": properties, "required": names[1:], "additionalProperties": False}


@each_family
def test_a_model_that_writes_at_random_still_meets_a_strict_schema(chats, family):
    for seed in range(12):
        schema = random_node(random.Random(seed))
        fields = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 100, "think": False}
        [(_, arguments)] = chats(family).calls("", tools=[tool(strict=True, **schema)], seed=seed, **fields)
        jsonschema.validate(arguments, schema)


def test_a_schema_s_optional_properties_come_in_any_order_and_its_required_ones_in_theirs(chats):
    schema = {"type": "object", "properties": dict.fromkeys("abc", True), "required": ["a", "c"]}
    form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    orders = {"abc": True, "bac": True, "acb": True, "acz": True, "ca": False, "ab": False}
    found = {order: chats("gemma2").allows(as_json(dict.fromkeys(order, 1)), response_format=form) for order in orders}
    assert found == orders


@pytest.mark.parametrize("family", sorted(WRITERS.keys() - {"nemo", "mistral-small", "gpt-oss"}))
def test_an_earlier_call_is_shown_as_the_model_wrote_it(chats, family):
    arguments = {"height": 1, "text": TEXT}
    call = {"id": "c", "function": {"name": "draw", "arguments": json.dumps(arguments, ensure_ascii=False)}}
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "c", "content": "b"})
    assert WRITERS[family]("draw", arguments) in chats(family).prompt(messages, tools=TOOLS)
