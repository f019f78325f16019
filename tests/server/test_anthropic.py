"""Anthropic's own client."""

import anthropic
import pytest
from support.scripted import say
from support.servers import Endpoint, user
from support.turns import ARGUMENTS, CALL, CALLS_TWICE, PARAMETERS, SCHEMA, TEXT, THOUGHT, thinks

TOOLS = [{"name": "weather", "description": "Tells it.", "input_schema": PARAMETERS}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, puppet):
    def ask(messages, **fields):
        fields = {
            "model": "any",
            "max_tokens": 400,
            "messages": user(messages) if isinstance(messages, str) else messages,
        } | fields
        if request.param == "whole":
            return puppet.anthropic.messages.create(**fields)
        with puppet.anthropic.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_a_text_its_end_and_its_usage(ask, puppet):
    fields = {"system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]}
    ask(say("One. Two."), **fields)
    message = ask(say("One. Two."), **fields)
    assert ([block.text for block in message.content], message.stop_reason) == (["One. Two."], "end_turn")
    counted = puppet.anthropic.messages.count_tokens(model="any", messages=user(say("One. Two.")), **fields)
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted.input_tokens
    assert (message.usage.input_tokens, message.usage.output_tokens, message.model) == (1, 10, "puppet")
    stopped = ask(say("One. Two."), stop_sequences=["x", ". T"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("One", "stop_sequence", ". T")
    assert (ask(say("One."), max_tokens=2).stop_reason, ask(say("")).content[0].text) == ("max_tokens", "")


def test_a_tool_loop_with_thinking(ask, puppet):
    first = ask(CALLS_TWICE, tools=TOOLS, thinking=THINKING)
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (THOUGHT, TEXT, "tool_use")
    assert [(call.name, call.input) for call in calls] == [("weather", ARGUMENTS)] * 2
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": thinks("Rain.")} for call in calls]
    messages = [*user(CALLS_TWICE), {"role": "assistant", "content": first.content}, *user(results)]
    second = ask(messages, tools=TOOLS, thinking=THINKING)
    assert (calls[0].id != calls[1].id, second.content[-1].text) == (True, "Rain.")
    earlier = first.usage.input_tokens + first.usage.cache_read_input_tokens + first.usage.output_tokens
    assert second.usage.cache_read_input_tokens >= earlier - 2


def test_a_budget_a_schema_a_chosen_tool_and_a_prefill(ask):
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    thought, text = ask(thinks('So {"a": 1}'), thinking=THINKING | {"budget_tokens": 4}, output_config=form).content
    assert (thought.thinking, text.text) == ("Let", '{"a": 1}')
    [call] = ask(say(f"{CALL}\n{CALL}"), tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}).content
    assert call.input == ARGUMENTS
    assert [block.type for block in ask(thinks("Hi"), thinking={"type": "disabled"}).content] == ["text"]
    assert ask([*user(say(" green")), {"role": "assistant", "content": "Red,"}]).content[0].text == " green"


def test_a_call_that_is_cut_off_comes_as_text(puppet):
    message = puppet.anthropic.messages.create(model="any", max_tokens=35, messages=user(say(CALL)), tools=TOOLS)
    assert (message.stop_reason, CALL.startswith(message.content[0].text)) == ("max_tokens", True)
    assert "days" in message.content[0].text


def test_a_line_that_differs_in_each_of_claude_code_s_requests_spoils_no_prefix(ask):
    for stamp in "0a1b2", "9f8e7":
        message = ask("a", system=f"x-anthropic-billing-header: cc_version=2.1.1; cch={stamp};You are an agent.")
    assert message.usage.input_tokens == 1


def test_errors_and_models(ask, puppet):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        Endpoint(puppet.port, "eve").anthropic.models.list()
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.BadRequestError, match="text only"):
        ask(user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}]))
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask("a" * 30_000)
    assert [model.display_name for model in puppet.anthropic.models.list()] == ["puppet"]
