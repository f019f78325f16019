"""Ollama's own client."""

import ollama
import pytest
from support.scripted import say
from support.servers import Endpoint, user
from support.turns import ARGUMENTS, CALL, CALLS_TWICE, SCHEMA, TEXT, THOUGHT, TOOL, thinks


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(puppet, stream):
    def ask(messages):
        reply = puppet.ollama.chat("any", messages, tools=[TOOL], think=True, stream=stream, keep_alive="5m")
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        said = {
            name: "".join(part.message[name] for part in parts if part.message.get(name))
            for name in ("content", "thinking")
        }
        calls = [call for part in parts for call in part.message.tool_calls or ()]
        return ollama.Message(role="assistant", tool_calls=calls, **said), parts[-1]

    message, last = ask(user(CALLS_TWICE))
    assert (message.thinking, message.content, last.done_reason) == (THOUGHT, TEXT, "stop")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("weather", ARGUMENTS)
    ] * 2
    assert min(last.eval_count, last.prompt_eval_count, last.eval_duration) > 50
    results = [{"role": "tool", "tool_name": "weather", "content": say("Rain.")}] * 2
    assert ask([*user(CALLS_TWICE), message, *results])[0].content == "Rain."


def test_generate(puppet):
    generate = puppet.ollama.generate
    reply = generate("any", thinks('So {"a": 1}'), system="Be brief.", format=SCHEMA, think="high", logprobs=True)
    assert (reply.thinking, reply.response, len(reply.logprobs)) == (THOUGHT, '{"a": 1}', reply.eval_count - 1)
    assert generate("any", say("{} So"), format="json", think=False).response == "{}"
    assert generate("any", say("<think>a"), raw=True).response == "<think>a"
    cut = generate("any", say("One. Two."), options={"num_predict": 3, "num_ctx": 4096, "top_k": -1, "seed": -1})
    assert (cut.response, cut.done_reason) == ("One", "length")
    parts = generate("any", say("One. Two."), options={"num_predict": -1, "stop": ["Two"]}, stream=True)
    assert "".join(part.response for part in parts) == "One. "
    assert generate("any").done_reason == puppet.ollama.chat("any").done_reason == "load"


def test_a_last_answer_is_continued_and_a_cut_off_call_is_text(puppet):
    assert puppet.ollama.chat("any", [*user(say(" b")), {"role": "assistant", "content": "a"}]).message.content == " b"
    message = puppet.ollama.chat("any", user(say(CALL)), tools=[TOOL], options={"num_predict": 35}).message
    assert (message.tool_calls, "days" in message.content) == (None, True)


def test_what_it_says_of_its_model(puppet):
    [listed], [running], shown = puppet.ollama.list().models, puppet.ollama.ps().models, puppet.ollama.show("any")
    assert (listed.model, running.name, running.context_length) == ("puppet", "puppet", 30_000)
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 30_000
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert puppet.exchange("/api/version")[2]["version"].count(".") == 2


def test_errors(puppet):
    for status, cause, attempt in [
        (401, "API key", lambda: Endpoint(puppet.port, "eve").ollama.list()),
        (400, "text only", lambda: puppet.ollama.generate("any", "a", images=[b"a"])),
        (
            400,
            "temperature",
            lambda: list(puppet.ollama.chat("any", user("a"), options={"temperature": -1}, stream=True)),
        ),
        (404, "embeddings are not supported", lambda: puppet.ollama.embed("any", "a")),
        (404, "--model", lambda: puppet.ollama.pull("any")),
    ]:
        with pytest.raises(ollama.ResponseError) as raised:
            attempt()
        assert (raised.value.status_code, cause in raised.value.error) == (status, True)
