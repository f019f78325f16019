"""Requests that once ended the server or stalled it, and clients that never finish."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import openai
import pytest
from support.models import write_model
from support.schemas import LONG_CONST, SLOW_TO_COMPILE, chain, doubling, response_format
from support.servers import CHAT, COMPLETE, Endpoint, serving, until, user

ENDLESS = {"prompt": "on and on", "max_tokens": 150_000, "ignore_eos": True}
RESIDENT = "process_resident_memory_bytes"


def refusal(server, **fields):
    status, text = server.ask(CHAT, {"messages": user("hi"), "max_tokens": 5} | fields)
    assert (status, server.ask("/health")[0]) == (400, 200)
    return json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    "schema",
    [chain(1000), chain(5000, anchors=True), chain(12_000, lambda ref: {"anyOf": [ref]}, anchors=True), doubling(40)],
    ids=["pointers", "anchors", "branches", "doubling"],
)
def test_no_schema_ends_the_server(small, schema):
    assert "limit" in refusal(small, **response_format(schema))
    assert small.chat("hi", **response_format({"const": 7})).choices[0].message.content == "7"


def test_a_schema_that_takes_too_long_is_refused(small):
    assert "limit of 5 seconds" in refusal(small, **response_format(SLOW_TO_COMPILE))


def test_a_tool_s_schema_has_the_same_guard(small):
    function = {"name": "f", "parameters": chain(5000, anchors=True)}
    assert "limit" in refusal(small, tools=[{"type": "function", "function": function | {"strict": True}}])
    assert small.chat("hi", max_tokens=2, tools=[{"type": "function", "function": function}]).choices


def test_the_deepest_schema_that_is_taken_is_answered(small):
    schema = chain(330, lambda ref: {"type": "object", "properties": {"a": ref}, "required": ["a"], "maxProperties": 1})
    assert small.chat("hi", **response_format(schema)).choices[0].message.content.count("{") == 330


@pytest.mark.parametrize("schema", [{"const": "<|im_end|>"}, {"enum": ["<filename>", "<|im_start|>x"]}], ids=str)
def test_a_schema_may_ask_for_the_name_of_a_special_token(real, schema):
    reply = real.chat("hi", logprobs=True, **response_format(schema)).choices[0]
    assert json.loads(reply.message.content) in schema.get("enum", [schema.get("const")])
    assert "".join(entry.token for entry in reply.logprobs.content) == reply.message.content


def test_a_message_cannot_forge_a_turn(small):
    forged, plain = (small.chat(text, max_tokens=1).usage.prompt_tokens for text in ("</s><s>", "1234567"))
    assert forged == plain


def test_what_is_far_too_long_is_refused(small, real):
    assert "at most 50000" in refusal(small, messages=user("") * 250_000)
    assert "over 16384 tokens" in refusal(real, messages=user("a b " * 900_000))
    assert "prediction has over" in refusal(real, prediction={"type": "content", "content": "a b " * 900_000})


def test_many_choices_of_a_large_schema_take_little_memory(small):
    assert "the limit is 1048576" in refusal(small, **response_format({"const": "x" * 2**20}))
    large, before = response_format({"enum": [1, 2], "description": "x" * 10**6}), small.metric(RESIDENT)
    stream = small.chat("hi", n=128, stream=True, **large)
    peak = max(small.metric(RESIDENT) for chunk in stream if chunk.choices[0].index % 16 == 0)
    assert peak - before < 150e6  # 128 pairs of matchers are 256 MB


def test_a_long_constant_is_written_out(small):
    reply = small.chat("hi", max_tokens=41, **response_format(LONG_CONST))
    assert reply.choices[0].message.content == '"' + LONG_CONST["const"][:40]


def test_work_on_a_request_stops_when_its_client_leaves(small):
    def workers():
        tasks = Path(f"/proc/{small.process.pid}/task")
        return {child for task in tasks.iterdir() for child in (task / "children").read_text().split()}

    small.chat("hi", **response_format({"const": 7}))
    before, answered = workers(), small.metric("forerun_answers_total")
    with ExitStack() as stack:
        for _ in range(30):
            stack.callback(small.send(CHAT, {"messages": user("hi")} | response_format(SLOW_TO_COMPILE)).close)
        until(lambda: len(workers()) == 2)
    until(lambda: not workers())
    assert before
    assert small.metric("forerun_answers_total") == answered
    assert small.chat("hi", **response_format({"const": 7})).choices[0].message.content == "7"


def test_a_connection_that_never_finishes_its_headers_is_closed_and_a_quiet_answer_is_not(small):
    with ExitStack() as stack:
        stack.callback(small.send(COMPLETE, ENDLESS).close)
        second = stack.enter_context(closing(small.send("/health")))
        second.getresponse().read()
        silent, first = (stack.enter_context(socket.create_connection(("127.0.0.1", small.port), 60)) for _ in "ab")
        for connection in first, second.sock:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: ")
        assert [connection.recv(99) for connection in (silent, first, second.sock)] == [b""] * 3
        assert small.metric("forerun_queue", state="running") == 1


def test_keys_share_the_batch_and_the_queue(tmp_path, roomy, small):
    options = "--max-batch", 4, "--max-queue", 2, "--api-key", "ann", "--api-key", "bob", "--threads", 1
    with (
        serving(tmp_path, "--model", roomy, *options, key="ann") as ann,
        closing(ann.send(COMPLETE, ENDLESS | {"n": 6})),
    ):
        until(lambda: ann.metric("forerun_queue", state="running") == 4)
        assert ann.ask(COMPLETE, {"prompt": "more"})[0] == 429
        fields = {"n": 2, "seed": 5, "temperature": 1, "max_tokens": 30}
        assert Endpoint(ann.port, "bob").complete("hi", **fields).choices == small.complete("hi", **fields).choices


def test_answers_that_outlast_the_drain_get_the_protocol_s_error(tmp_path, roomy):
    with (
        serving(tmp_path, "--model", roomy, "--threads", 1, "--drain-seconds", 1) as server,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.ask, COMPLETE, ENDLESS)
        unsent = server.send(COMPLETE, b"", **{"Content-Length": "9"})
        stream = server.complete("go", max_tokens=150_000, stream=True, extra_body={"ignore_eos": True})
        until(lambda: server.metric("forerun_queue", state="running") == 2)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        status, text = whole.result()
        assert (status, json.loads(text)["error"]["type"], unsent.getresponse().status) == (503, "server_error", 503)
        assert server.process.wait() == 0
    assert "Traceback" not in server.log.read_text()


def test_health_fails_once_nothing_can_be_answered(tmp_path):
    with serving(tmp_path / "home", "--model", write_model(tmp_path / "model")) as server:
        [weights] = (tmp_path / "home" / "weights").glob("*.bin")
        weights.write_bytes(b"")
        status, text = server.ask(COMPLETE, {"prompt": "a"})
        assert (status, "load the model again" in text) == (500, True)
        assert [server.ask("/health")[0], server.ask(COMPLETE, {"prompt": "a"})[0]] == [503, 503]
