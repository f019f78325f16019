"""Every legal escape of JSON is allowed wherever the character that it stands for is."""

import json
import random
import re

import pytest
from jsonschema import Draft202012Validator
from llguidance import LLMatcher, LLTokenizer
from support.chats import Chat, tool, write_family
from support.schemas import response_format

from forerun.chat.rules import Rules
from forerun.chat.values import answer_rule

TEXT, WRITTEN = "Montréal a/b 😀", r'"Montr\u00e9al a\/b \uD83D\ude00"'
STRING = {"type": "string"}


def checker(schema, strict=True):
    rules = Rules({}, {})
    start = LLMatcher(LLTokenizer("byte"), rules.lark(answer_rule(rules, schema, strict=strict)), log_level=0)
    assert not start.is_error(), start.get_error()

    def allows(text):
        matcher, tokens = start.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return allows


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING, WRITTEN),
        (STRING | {"minLength": len(TEXT), "maxLength": len(TEXT)}, WRITTEN),
        (STRING | {"pattern": "^M.*$", "maxLength": len(TEXT)}, WRITTEN),
        (STRING | {"pattern": "é"}, WRITTEN),
        ({"enum": ["Montreux", TEXT]}, WRITTEN),
        ({"type": ["string", "null"]}, WRITTEN),
        ({}, f"[{{{WRITTEN}: {WRITTEN}}}]"),
        ({"type": "array"}, f"[{WRITTEN}]"),
        ({"type": "object", "additionalProperties": STRING}, f"{{{WRITTEN}: {WRITTEN}}}"),
        (
            {"properties": {TEXT: STRING}, "required": [TEXT], "additionalProperties": False},
            f"{{{WRITTEN}: {WRITTEN}}}",
        ),
        ({"type": "array", "prefixItems": [{}, STRING | {"pattern": "^M"}], "items": False}, f"[1, {WRITTEN}]"),
        ({"type": "array", "items": STRING | {"pattern": "^M"}, "minItems": 1, "maxItems": 1}, f"[{WRITTEN}]"),
        ({"allOf": [STRING, {"minLength": 1}]}, r'"Montr\u00e9al"'),
    ],
)
def test_escapes_are_allowed_wherever_a_string_is(schema, text):
    assert checker(schema)(text)


@pytest.mark.parametrize("unenforced", [{"format": "path"}, {"pattern": "^(?!a)"}])
def test_escapes_are_allowed_beside_a_keyword_that_is_left_to_the_model(unenforced):
    assert checker(STRING | unenforced, strict=False)(WRITTEN)


def test_an_array_takes_what_jsonschema_does():
    rng, kinds = random.Random(0), [STRING, {"type": "integer"}, {}]
    for _ in range(150):
        every = {"prefixItems": rng.choices(kinds, k=rng.randrange(1, 4)), "items": rng.choice([*kinds, False])}
        every |= {"minItems": rng.randrange(2), "maxItems": rng.randrange(1, 5)}
        schema = {"type": "array"} | dict(rng.sample(sorted(every.items()), rng.randrange(1, 5)))
        if schema.get("items") is False and schema.get("minItems") and "prefixItems" not in schema:
            continue  # no array fits
        allows = checker(schema)
        for value in (rng.choices(["a", 1], k=rng.randrange(6)) for _ in range(20)):
            assert allows(json.dumps(value)) == Draft202012Validator(schema).is_valid(value), (schema, value)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (STRING, r'"\ud83d"'),
        (STRING, r'"\x41"'),
        (STRING | {"maxLength": len(TEXT) - 1}, WRITTEN),
        ({"enum": ["Montréal"]}, r'"Montr\u00e8al"'),
        ({"properties": {"a": {"type": "integer"}}}, r'{"\u0061": "not a number"}'),
        ({"properties": {"é": {"type": "integer"}}}, r'{"\u00E9": "not a number"}'),
    ],
)
def test_an_escape_is_no_way_around_the_schema(schema, text):
    assert not checker(schema)(text)


@pytest.mark.parametrize(
    "pattern",
    ["^[^/]+$", r"^\S+ ?$", "^(a|é)+/?$", r"^[a-ÿ\n]{1,3}$", "^a|/$", r'["\\]', r"^\d*\D$", r"^.?\u00e9", "^(?:a.)*?$"],
)
def test_a_pattern_judges_the_text_and_not_its_spelling(pattern):
    rng, allows, verdicts = random.Random(pattern), checker(STRING | {"pattern": pattern}), set()
    for _ in range(300):
        text = "".join(rng.choices('aaé/ "\\\t1中😀', k=rng.randrange(4)))
        spelled = [json.dumps(one, ensure_ascii=rng.random() < 0.5)[1:-1] for one in text]
        written = "".join(rng.choice(["/", r"\/", r"\u002F"]) if one == "/" else one for one in spelled)
        verdicts.add(matches := bool(re.search(pattern, text, re.ASCII)))
        assert allows(f'"{written}"') == matches, written
    assert verdicts == {True, False}


@pytest.mark.parametrize("vocabulary", ["published", "text"])
def test_the_model_s_escapes_come_back_as_it_meant_them(tmp_path, vocabulary):
    chat, city = Chat(write_family(tmp_path, "qwen2.5", vocabulary)), {"properties": {"city": STRING}}
    written = f'{{"city": {WRITTEN}}}'
    assert json.loads(chat.answer(written, **response_format(city)).output.text) == {"city": TEXT}
    call = f'<tool_call>\n{{"name": "f", "arguments": {written}}}\n</tool_call>'
    assert chat.calls(call, tools=[tool(**city)]) == [("f", {"city": TEXT})]
