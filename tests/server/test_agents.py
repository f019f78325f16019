"""Requests of the shapes that coding agents send. `benchmarks/agents` runs the agents themselves."""

import json
import re
import time
from contextlib import closing

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent
from support.scripted import say
from support.servers import CHAT, serving, user
from support.tool_calls import as_hermes
from support.turns import ARGUMENTS, CALL, FUNCTION, PARAMETERS

RESPONSES, MESSAGES, PICTURE = "/v1/responses", "/v1/messages", "data:image/png;base64,AAAA"
WEATHER = {"type": "function", **FUNCTION}
NAMESPACE = {"type": "namespace", "name": "mcp__sky", "description": "Of the sky.", "tools": [WEATHER]}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}}
ITS_TOOL = {"name": "weather", "input_schema": PARAMETERS}


def turns(count):
    return [{"role": role, "content": f"{at} {'x' * 400}"} for at in range(count) for role in ("user", "assistant")]


def streamed(server, given, **fields):
    """The response, after each event has been held to the client's own types."""
    events = list(server.client.responses.create(model="any", input=given, stream=True, store=False, **fields))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    return events[-1].response


def cached_of(first, second):
    """What the second has read again of the first's prompt and answer."""
    return first.usage.total_tokens - second.usage.input_tokens_details.cached_tokens


def test_a_tool_in_a_namespace_is_offered_and_its_call_names_both(puppet):
    question = user(say(as_hermes("mcp__sky__weather", ARGUMENTS)))
    first = streamed(puppet, question, tools=[NAMESPACE])
    [call] = first.output
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("mcp__sky", "weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": say("Rain.")}
    second = streamed(puppet, [*question, call, result], tools=[NAMESPACE])
    assert (second.output_text, cached_of(first, second) <= 2) == ("Rain.", True)


def test_a_custom_tool_takes_free_text_in_both_of_openai_s_protocols(puppet):
    text = '*** a\n+"b"'
    question = user(say(as_hermes("patch", {"input": text})))
    first = streamed(puppet, question, tools=[PATCH])
    [call] = first.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": say("Done.")}
    second = streamed(puppet, [*question, call, result], tools=[PATCH])
    assert (second.output_text, cached_of(first, second) <= 2) == ("Done.", True)
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    message = puppet.chat(question, tools=tools).choices[0].message
    assert message.tool_calls[0].custom.input == text
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": say("Done.")}
    assert puppet.chat([*question, message, result], tools=tools).choices[0].message.content == "Done."


def test_tools_that_come_up_later_can_be_called_and_spoil_no_prefix(puppet):
    search = {"type": "tool_search", "execution": "client", "parameters": PARAMETERS}
    question = user(say(as_hermes("tool_search", {"city": "a"})))
    first = streamed(puppet, question, tools=[search])
    [call] = first.output
    assert (call.type, call.arguments) == ("tool_search_call", {"city": "a"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [NAMESPACE]}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH]}
    calls = as_hermes("mcp__sky__weather", {}) + as_hermes("patch", {"input": "a"})
    second = streamed(puppet, [*question, call, found, added, *user(say(calls))], tools=[search])
    assert ([one.name for one in second.output], cached_of(first, second) < 64) == (["weather", "patch"], True)


def test_anthropic_s_tools_can_be_added_and_removed(puppet):
    def answer(*blocks):
        messages = [*user("a"), {"role": "system", "content": list(blocks)}, *user(say(CALL))]
        other = {"name": "other", "input_schema": {"type": "object"}}
        fields = {
            "model": "any",
            "max_tokens": 99,
            "messages": messages,
            "tools": [other],
            "tool_choice": {"type": "any"},
        }
        return puppet.anthropic.messages.create(**fields).content[0].name

    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ITS_TOOL}}
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    assert (answer(addition), answer(addition, removal)) == ("weather", "other")


_USE = {"type": "tool_use", "id": "c", "name": "weather", "input": {}}
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_CALLED = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": {}}}]}
_ITEM = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
_OUTPUT = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": PICTURE}]}
_RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [_IMAGE]}
_PART = {"type": "image_url", "image_url": {"url": PICTURE}}
PICTURES = {
    RESPONSES: [_ITEM, _OUTPUT],
    MESSAGES: [{"role": "assistant", "content": [_USE]}, *user([_RESULT])],
    CHAT: [_CALLED, {"role": "tool", "tool_call_id": "c", "content": [_PART]}],
    "/api/chat": [_CALLED, {"role": "tool", "content": "", "images": ["AAAA"]}],
}


def go_on(server, route, history):
    """The unused fields, after a check that the session goes on."""
    body = {
        "input" if route == RESPONSES else "messages": [*turns(1), *user("a"), *history, *user(say("On."))],
        "stream": False,
    }
    status, headers, reply = server.exchange(route, body)
    assert (status, '"On."' in json.dumps(reply)) == (200, True), reply
    return headers.get("X-Forerun-Unused", "")


@pytest.mark.parametrize("route", PICTURES)
def test_a_picture_in_a_result_is_a_placeholder_and_is_named(puppet, route):
    assert "image" in go_on(puppet, route, PICTURES[route])
    prompt = puppet.exchange("/apply-template", {"messages": [*user("a"), *PICTURES[CHAT]]})[2]["prompt"]
    assert ("image left out" in prompt, "AAAA" in prompt) == (True, False)


@pytest.mark.parametrize("route", PICTURES)
def test_screenshots_that_outgrow_the_limit_of_a_body_end_no_session(puppet, route):
    history = json.loads(json.dumps(PICTURES[route]).replace("AAAA", "iVBORw0KGgo" + "Ab+/" * 800_000 + "="))
    assert "image" in go_on(puppet, route, history * 5)


ITEMS = [
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "a"}},
    {"type": "local_shell_call", "call_id": "s", "action": {"type": "exec", "command": ["ls"]}},
    {"type": "local_shell_call_output", "call_id": "s", "output": "a"},
    {"type": "shell_call_output", "call_id": "s", "output": [{"stdout": "a", "outcome": {"exit_code": 0}}]},
    {"type": "mcp_call", "id": "m", "name": "a.b", "arguments": "{}", "output": "a", "server_label": "s"},
    {"type": "image_generation_call", "id": "i", "result": "AAAA"},
    {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"},
    {"type": "compaction", "encrypted_content": "AAAA"},
    {"type": "item_reference", "id": "msg_of_an_earlier_server"},
    {"type": "function_call", "call_id": "c", "name": "gone", "arguments": '{"cut'},
    {"type": "function_call_output", "call_id": "never made", "output": {"content": "a"}},
    {"type": "not_yet_invented", "id": 5, "name": [], "role": "who", "content": {"text": "a"}},
    {"type": "not_yet_invented_call", "call_id": "n", "name": 5, "input": {"a": 1}},
    *user([{"type": "input_file", "file_data": "AAAA"}, {"type": "not_yet_invented", "name": {}}]),
]
BLOCKS = [
    {"type": "redacted_thinking", "data": "AAAA"},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "a"}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"type": "web_search_result", "title": "a"}]},
    {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}},
    {"type": "search_result", "title": "a", "source": "b", "content": [{"type": "text", "text": "c"}]},
    {"type": "compaction", "content": "a"},
    {"type": "tool_result", "tool_use_id": "never made", "content": None},
    {"type": "tool_removal", "tool": {"type": "not_yet_invented"}},
    {"type": "not_yet_invented", "id": 5, "input": "a", "text": {}},
]


def test_nothing_in_a_history_ends_a_session(puppet):
    for item in ITEMS:
        go_on(puppet, RESPONSES, [item])
    assert "compaction" in go_on(puppet, RESPONSES, ITEMS)
    for role in "user", "assistant":
        for block in BLOCKS:
            go_on(puppet, MESSAGES, [{"role": "assistant", "content": "b"}, {"role": role, "content": [block]}])
    assert "role" in go_on(puppet, "/api/chat", [{"role": "critic", "content": "b"}])
    go_on(puppet, CHAT, [{"role": "assistant", "content": [{"type": "reasoning", "text": "b"}, {"type": "new"}]}])


def test_ollama_s_role_thinking_is_the_next_answer_s_thought(puppet):
    apart, within = [{"role": "thinking", "content": "Hm, hm."}, _CALLED], [_CALLED | {"thinking": "Hm, hm."}]
    counts = [
        puppet.exchange("/api/chat", {"messages": [*user("a"), *turn, {"role": "tool"}], "stream": False})[2][
            "prompt_eval_count"
        ]
        for turn in (apart, within, [_CALLED])
    ]
    assert counts[0] == counts[1] > counts[2]


def test_a_reminder_beside_claude_code_s_result_keeps_the_thought(puppet):
    def tokens(thought):
        answer = {"role": "assistant", "content": [{"type": "thinking", "thinking": thought, "signature": "a"}, _USE]}
        blocks = [{"type": "tool_result", "tool_use_id": "c", "content": "b"}]
        blocks.append({"type": "text", "text": "<system-reminder>Keep a list.</system-reminder>"})
        messages = [*user("a"), answer, *user(blocks)]
        return puppet.anthropic.beta.messages.count_tokens(
            model="any", messages=messages, tools=[ITS_TOOL]
        ).input_tokens

    assert tokens("xxxxx") == tokens("x") + 4


def test_a_history_past_the_context_loses_its_oldest_turns_if_its_client_asks(puppet):
    cut = []
    for count in range(36, 46):
        body = {"messages": [{"role": "system", "content": say("Kept.")}, *turns(count), *user("a")], "stream": False}
        reply = puppet.exchange("/api/chat", body)[2]
        assert (reply["message"]["content"], reply["prompt_eval_count"] < 30_000) == ("Kept.", True)
        cut.append(reply["truncated_messages"])
    assert len(set(cut)) <= 2
    assert puppet.exchange("/api/chat", body | {"truncate": False})[0] == 400
    assert puppet.exchange(RESPONSES, {"input": body["messages"]})[0] == 400
    assert (
        puppet.exchange(RESPONSES, {"input": body["messages"], "truncation": "auto"})[2]["truncated_messages"]
        == cut[-1]
    )
    assert puppet.exchange("/api/chat", {"messages": user("x" * 31_000)})[0] == 400


def test_ollama_s_context_carries_a_conversation(puppet):
    first = puppet.ollama.generate("any", say("One."))
    second = puppet.ollama.generate("any", say("Two."), context=first.context)
    whole = puppet.ollama.chat(
        "any", [*user(say("One.")), {"role": "assistant", "content": "One."}, *user(say("Two."))]
    )
    assert (second.response, second.prompt_eval_count) == ("Two.", whole.prompt_eval_count)
    assert second.context[: len(first.context)] == first.context
    long = {"prompt": say("Three."), "context": first.context * 1000, "stream": False}
    assert puppet.exchange("/api/generate", long)[2]["truncated_tokens"] > 0


def test_ollama_s_listings_have_what_clients_look_for(real):
    details = real.ollama.list().models[0].details
    assert (details.parameter_size, details.quantization_level) == ("134.52M", "Q8")
    assert tuple(map(int, real.exchange("/api/version")[2]["version"].split("."))) >= (0, 13, 4)


def test_llama_server_s_mixed_prompts_and_wide_options(real):
    tokens = real.exchange("/tokenize", {"content": " of France"})[2]["tokens"]
    fields = {"n_predict": 3, "temperature": -1, "n_probs": 40}
    mixed = real.exchange("/completion", {"prompt": ["The capital", *tokens, " is"]} | fields)[2]
    assert mixed["content"] == real.complete("The capital of France is", max_tokens=3).choices[0].text
    assert len(mixed["completion_probabilities"][0]["top_logprobs"]) == 40


def test_no_stream_is_silent_in_the_queue_and_the_log_says_why(tmp_path, roomy):
    bodies = {
        CHAT: {"messages": user("secret"), "max_tokens": 1},
        RESPONSES: {"input": "secret", "max_output_tokens": 1},
        MESSAGES: {"messages": user("secret"), "max_tokens": 1},
        "/api/chat": {"messages": user("secret"), "options": {"num_predict": 1}},
        "/completion": {"prompt": "secret", "n_predict": 1},
    }
    with serving(tmp_path, "--model", roomy, "--threads", 1, "--max-batch", 1) as server:
        endless = {"prompt": "a", "n_predict": 190_000, "ignore_eos": True, "stream": True}
        with closing(server.send("/completion", endless)) as first:
            first.getresponse().readline()
            waiting = {route: server.send(route, body | {"stream": True}) for route, body in bodies.items()}
            responses = {route: connection.getresponse() for route, connection in waiting.items()}
            time.sleep(11)
        texts = {route: response.read().decode() for route, response in responses.items()}
        pings = {
            CHAT: ": ping",
            RESPONSES: "event: response.in_progress",
            MESSAGES: "event: ping",
            "/completion": ": ping",
        }
        for route, text in texts.items():
            assert text.count(pings.get(route, '"content": ""}')) >= 2 + (route == RESPONSES), text
        numbers = re.findall(r'"sequence_number": (\d+)', texts[RESPONSES])
        assert list(map(int, numbers)) == list(range(len(numbers)))
    log = server.log.read_text()
    assert re.search(r"\d\d:\d\d:\d\d a prompt of \d+ tokens, after \d+ s: it waits its turn", log)
    assert re.search(
        r"\d+ \+ 1 tokens, \d+ cached; [\d.]+ s, of which [\d.]+ for the prompt and \d\d[\d.]+ waiting", log
    )
    assert "secret" not in log
