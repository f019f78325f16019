"""A tool's schema never fails a request, and never forbids a valid value."""

import json
import os
import random

import pytest
from support.chats import tool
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
