"""The Responses API, through OpenAI's own client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.scripted import say
from support.servers import Endpoint, user
from support.turns import ARGUMENTS, CALL, CALLS_TWICE, FUNCTION, TEXT, THOUGHT, thinks

from forerun.server import stored
from forerun.server.call import Stored

TOOLS = [{"type": "function", **FUNCTION, "strict": False}]


@pytest.fixture(params=["whole", "streamed"])
def ask(request, puppet):
    def ask(given, **fields):
        """Every event and reply is held to the client's own types."""
        if request.param == "whole":
            raw = puppet.client.responses.with_raw_response.create(model="any", input=given, **fields)
            return Response.model_validate(json.loads(raw.text))
        events = list(puppet.client.responses.create(model="any", input=given, stream=True, **fields))
        for number, event in enumerate(events):
            assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()).sequence_number == number
        for index, item in enumerate((response := events[-1].response).output):
            own = [event for event in events if getattr(event, "output_index", None) == index]
            assert (own[0].item.id, own[-1].item.to_dict()) == (item.id, item.to_dict())
            text = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        return response

    return ask


def test_a_tool_loop_goes_on_by_id_by_items_or_by_references(ask):
    fields = {"tools": TOOLS, "instructions": "Be brief.", "reasoning": {"effort": "high"}}
    first = ask(CALLS_TWICE, **fields)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == (THOUGHT, TEXT, "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("weather", ARGUMENTS)] * 2
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": say("Rain.")} for call in calls]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        ask(results, previous_response_id=first.id, **fields),
        ask([*user(CALLS_TWICE), *first.output, *results], **fields),
        ask([*user(CALLS_TWICE), *references, *results], **fields),
    ]
    assert [second.output_text for second in seconds] == ["Rain."] * 3
    assert seconds[0].usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 2
    assert {second.usage.input_tokens - second.usage.input_tokens_details.cached_tokens for second in seconds[1:]} == {
        1
    }
    third = ask("And?", previous_response_id=seconds[0].id, **fields)
    assert third.usage.input_tokens > seconds[0].usage.input_tokens - len(THOUGHT) - 10


def test_limits_logprobs_and_choices_of_tools(ask, puppet):
    cut = ask(say(CALL), tools=TOOLS, max_output_tokens=35)
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )
    [scored] = ask(say("ab"), top_logprobs=2).output[0].content
    assert [(one.token, len(one.top_logprobs)) for one in scored.logprobs] == [("a", 2), ("b", 2)]
    chosen = {"type": "function", "name": "weather"}
    assert len(ask(say(f"{CALL}\n{CALL}"), tools=[*TOOLS, {"type": "web_search"}], tool_choice=chosen).output) == 1
    assert puppet.client.responses.input_tokens.count(input=say("")).input_tokens == ask(say("")).usage.input_tokens


def test_the_client_s_helpers(puppet):
    class Answer(pydantic.BaseModel):
        a: int

    with puppet.client.responses.stream(model="any", input=thinks('So {"a": 1}'), text_format=Answer) as stream:
        assert stream.get_final_response().output_parsed == Answer(a=1)


def test_a_response_is_kept_for_its_own_key_unless_it_asks_not_to_be(ask, puppet):
    kept, unkept, responses = ask(say("a")), ask(say("a"), store=False), puppet.client.responses
    assert responses.retrieve(kept.id).output_text == "a"
    with pytest.raises(openai.BadRequestError, match="previous_response_id names is not here"):
        ask("b", previous_response_id=unkept.id)
    with pytest.raises(openai.BadRequestError, match="previous_response_id names is not here"):
        Endpoint(puppet.port, "bob").client.responses.create(input="b", previous_response_id=kept.id)
    responses.delete(kept.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(kept.id)


def test_the_store_drops_what_a_key_has_used_least_and_nothing_of_another_s():
    store, third = stored.ResponseStore(keys=64), stored.BYTES_IN_ALL // 64 // 3
    store.keep("bob", Stored("b", b"", b""))
    for name in "012":
        store.keep("ann", Stored(name, b"", bytes(third)))
        store.find("ann", "0")
    store.keep("ann", Stored("huge", b"", bytes(4 * third)))
    assert [name for name in ("0", "1", "2", "huge", "b") if store.find("ann", name)] == ["0", "2"]
    assert store.find("bob", "b")


def test_errors(ask):
    with pytest.raises(openai.BadRequestError, match="text only"):
        ask(user([{"type": "input_image", "image_url": "a"}]))
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        ask("a", conversation="conv_1")
    with pytest.raises(openai.BadRequestError, match="no messages"):
        ask([])
