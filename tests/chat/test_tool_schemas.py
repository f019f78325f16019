"""A tool's schema never fails a request, and never forbids a valid value."""

import json
import os
import random

import pytest
from support.chats import tool
from support.servers import user
from support.tool_calls import FORMS, WRITERS
from support.tool_schemas import STYLES, random_tool

COUNT = int(os.environ.get("FORERUN_TEST_SCHEMAS", "100"))  # for each form


@pytest.mark.parametrize("family", FORMS)
def test_a_valid_value_of_a_random_schema_comes_back_unchanged(chats, family):
    failures = []
    for seed in range(FORMS.index(family) * COUNT, (FORMS.index(family) + 1) * COUNT):
        schema, arguments = random_tool(random.Random(seed), STYLES[seed % 3])
        chat = chats(family, "text" if seed % 4 == 3 else "published")
        try:
            calls = chat.read(WRITERS[family]("f", arguments), tools=[tool(**schema)]).calls
            assert [(call.name, json.loads(call.arguments)) for call in calls] == [("f", arguments)], calls
        except Exception as error:
            failures.append(f"{seed}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)


A, B = ({"type": "object", "properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"a": {"type": "string", "maxLength": 10_000}}}, {"a": "text"}),
        ({"allOf": [A, B]}, {"b": 2, "a": 1}),
        ({"properties": {"a": {"type": "object", "properties": {}}}}, {"a": {"own": 1}}),
        ({"properties": {"a": {"enum": [90, 180], "default": 90}}}, {"a": 180}),
        ({"properties": {"a": {"type": "string", "pattern": "^a|b$"}}}, {"a": "ax"}),
        ({"properties": {"a": {"type": "string", "maxLength": 20}}}, {"a": "<b>bold</b>"}),
        ({"properties": {"a": {"type": "array", "items": [{"type": "string"}, A | B]}}}, {"a": ["x", {"b": 1}, 3]}),
        (
            {"properties": {"a": {"allOf": [A, B], "not": {"required": ["c"]}, "nullable": True}}},
            {"a": {"b": 2, "a": 1}},
        ),
    ],
    ids=["long", "allOf", "open", "default", "branches", "tag", "tuple", "condition"],
)
def test_schemas_that_once_lost_a_call(chats, family, schema, arguments):
    assert chats(family).calls(WRITERS[family]("f", arguments), tools=[tool(**schema)]) == [("f", arguments)]


@pytest.mark.parametrize("family", FORMS)
def test_the_model_is_shown_every_name_and_value_that_the_grammar_will_demand(chats, family):
    inner = {"type": "object", "properties": {"depth_mm": {"enum": ["shallow", 417]}}, "required": ["depth_mm"]}
    named = {name: {"type": "string", "description": f"about_{name}"} for name in ("description", "type", "required")}
    parts = [{"properties": named}, {"properties": {"holes": {"type": "array", "items": {"$ref": "#/$defs/Hole"}}}}]
    parts.append({"properties": {"serial": {"anyOf": [{"type": "string", "pattern": "^QX"}, {"type": "null"}]}}})
    prompt = chats(family).prompt(user("a"), tools=[tool(allOf=parts, **{"$defs": {"Hole": inner}})])
    words = "about_description", "about_type", "about_required", "holes", "depth_mm", "shallow", "417", "QX"
    assert [word for word in words if word not in prompt] == []


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": False}, "required": ["a"]},
        {"properties": {"a": {"type": "integer", "minimum": 5, "maximum": 1}}, "required": ["a"]},
        {"properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]},
        {"properties": {"a": {"$ref": "#"}}, "required": ["a"]},
    ],
    ids=["false", "bounds", "circle", "endless"],
)
def test_a_schema_that_nothing_meets_is_left_to_the_model(chats, family, schema):
    arguments = {"a": {"a": 1} if schema["properties"]["a"] == {"$ref": "#"} else 1}
    assert chats(family).calls(WRITERS[family]("f", arguments), tools=[tool(**schema)]) == [("f", arguments)]
