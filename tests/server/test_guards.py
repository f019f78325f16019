"""Bad requests, rude clients, limits, keys and shutdown."""

import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
from support.models import forerun
from support.servers import CHAT, COMPLETE, Endpoint, serving, until, user
from support.traffic import one_request

ENDLESS = {"prompt": "on and on", "max_tokens": 150_000, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}


def schema(definition):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition, "strict": True}}
    }


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels > 1 else {"type": "null"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs a content"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "text only"),
        ({"n": 129}, "128"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"seed": 2**70}, "seed"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        (schema(nested(65)), "64 levels"),
        (schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema({"$ref": "#"}), "cannot be enforced"),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        ({"prompt": [-1]}, "token of the prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": ["a"] * 65, "n": 2}, "130"),
        ({"prompt": "a" * 200_001, "stream": True}, "200001 tokens, and the model's context holds 200000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_cannot_be_honoured_gets_a_400_that_names_it(small, fields, cause):
    status, text = (
        small.ask(COMPLETE, fields) if "prompt" in fields else small.ask(CHAT, {"messages": user("hi")} | fields)
    )
    error = json.loads(text)["error"]
    assert (status, error["type"], set(error)) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert cause in error["message"]


def test_what_changes_no_answer_is_taken(small):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "stop": None, "audio": None} | schema(nested(64))
    body = json.dumps({"messages": user("hi"), "max_tokens": 2} | harmless)
    assert small.ask(CHAT, b"\xef\xbb\xbf" + body.encode() + b"\r\n")[0] == 200


def test_bodies_and_routes(small):
    for body in b"", b"{", b"[]", b"\xff", b"[" * 100_000:
        assert small.ask(COMPLETE, body)[0] == 400
    assert small.ask(COMPLETE, b"", **{"Content-Length": str(2**26 + 1)})[0] == 413  # without waiting for it
    assert small.ask(COMPLETE, iter([b" " * 2**23, b" "]))[0] == 413
    for route, expected in ("/v1/images/generations", 404), (CHAT, 405), ("/v1/nothing", 404):
        status, text = small.ask(route)
        assert (status, list(json.loads(text))) == (expected, ["error"])
    assert small.ask(COMPLETE, {"prompt": "a"}, Origin="https://example.com")[0] == 403
    assert small.ask(COMPLETE, {"prompt": "a"}, Origin="http://localhost:3000")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work_and_frees_its_cache(small, stream):
    before = small.metric("forerun_answers_total", outcome="cancelled")
    with closing(small.send(COMPLETE, ENDLESS | {"stream": stream, "n": 2})):
        until(lambda: small.metric("forerun_queue", state="running") == 2)
    until(lambda: small.metric("forerun_answers_total", outcome="cancelled") == before + 2)
    assert small.idle


def test_a_client_that_stops_reading_holds_nobody_up(small):
    before = small.metric("forerun_answers_total", outcome="length")
    # Some 20 MB, which no socket's buffers hold.
    with closing(small.send(COMPLETE, ENDLESS | {"max_tokens": 800, "n": 32, "logprobs": 20, "stream": True})) as deaf:
        until(lambda: small.metric("forerun_answers_total", outcome="length") == before + 32, 120)
        assert small.complete("hi", max_tokens=3).usage.completion_tokens == 3
        assert deaf.getresponse().read().endswith(b"data: [DONE]\n\n")


def test_mixed_traffic_leaves_no_error_and_no_cache_in_use(small):
    with ThreadPoolExecutor(12) as pool:
        outcomes = Counter(pool.map(lambda number: one_request(small, number, 30), range(400)))
    assert set(outcomes) == {200, 400, "cancelled"}
    until(lambda: small.idle)
    assert small.metric("forerun_answers_total", outcome="failed") == 0
    assert "Traceback" not in small.log.read_text()


def test_a_full_queue_gets_a_429_and_a_small_cache_changes_no_answer(tmp_path, roomy, small):
    options = "--max-batch", 2, "--max-queue", 1, "--cache-gb", 0.0012, "--threads", 1
    with serving(tmp_path, "--model", roomy, *options) as server:
        limit = server.client.models.list().data[0].max_model_len
        with pytest.raises(openai.BadRequestError, match=f"9000 tokens.*--cache-gb holds {limit}"):
            server.complete("a" * 9000)
        filled = server.complete("a" * (limit - 3), max_tokens=99, extra_body={"ignore_eos": True})
        assert (filled.usage.total_tokens, filled.choices[0].finish_reason) == (limit, "length")

        fields = {"n": 3, "seed": 1, "temperature": 1, "max_tokens": limit - 100, "extra_body": {"ignore_eos": True}}
        with ThreadPoolExecutor(1) as pool:
            crowded = pool.submit(server.complete, "b", **fields)
            until(lambda: server.metric("forerun_queue") == 3)
            with pytest.raises(openai.RateLimitError, match="limit of 1"):
                server.complete("c")
        assert crowded.result().choices == small.complete("b", **fields).choices


def test_one_key_s_text_shows_nowhere_in_another_s_replies_or_in_the_log(tmp_path, roomy):
    secret = "the password is swordfish; " * 4

    def observed(server):
        fields = {"max_tokens": 60, "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = server.complete(secret, extra_body={"ignore_eos": True}, **fields)
        counts = [last.timings[name] for name in ("cache_n", "steps", "draft_n", "draft_n_accepted")]
        return [chunk.choices for chunk in chunks], counts

    with serving(
        tmp_path, "--model", roomy, "--tree-nodes", 8, "--learn", "--api-key", "ann", "--api-key", "bob", key="ann"
    ) as ann:
        fresh, knowing = observed(ann), observed(ann)
        assert knowing[1][0] > fresh[1][0]
        assert knowing[1][1] < fresh[1][1]
        assert knowing[0] == fresh[0]  # chunks do not follow steps
        assert observed(Endpoint(ann.port, "bob")) == fresh
        stream = ann.ask(COMPLETE, {"prompt": secret, "stream": True})[1]
        assert {len(line) % 32 for line in stream.splitlines() if "{" in line} == {len('data: , "obfuscation": ""')}

        stranger = Endpoint(ann.port, "eve")
        assert [stranger.ask(route)[0] for route in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
        with pytest.raises(openai.AuthenticationError):
            stranger.complete(secret)
        assert ann.ask(COMPLETE, {"prompt": secret, "n": secret})[0] == 400
    assert len(list((tmp_path / "tables").glob("*.key-*.npz"))) == 2 == len(list((tmp_path / "tables").glob("*.npz")))
    assert not any(word in ann.log.read_text() for word in ("swordfish", "bob"))
    assert "tokens/step; drafters: table, copying\n" in ann.log.read_text()


def test_sigterm_drains_and_saves_the_table(tmp_path, roomy):
    with serving(tmp_path, "--model", roomy, "--learn", "--threads", 1) as server:
        stream = server.complete("go", max_tokens=4000, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait() == 0
    assert len(list((tmp_path / "tables").glob("*.npz"))) == 1


def test_a_start_that_cannot_work_says_why_in_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = forerun("serve", "--model", tiny, "--port", taken.getsockname()[1])
    assert (status, errors.count("\n"), "in use" in errors) == (1, 1, True)
    for option, value, cause in (
        ("--api-key", "", "empty"),
        ("--cache-gb", 1e-6, "holds only"),
        ("--max-batch", 0, "max_batch"),
    ):
        status, _, errors = forerun("serve", "--model", tiny, "--port", 0, option, value)
        assert (status, cause in errors.splitlines()[-1]) == (2, True)
