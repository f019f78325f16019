"""Every flag, route, field and metric of release 0.1.0's server, as they are on the wire."""

import contextlib
import json
import socket
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families
from released.common import END, HEADS, SAMPLING, SEEDED, load, tables, user
from support.servers import CHAT, COMPLETE, Endpoint, serving, until

PROMPT = "<s>user: one</s><s>assistant: "  # what the template makes of user("one")
SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": SCHEMA, "strict": True}}
    for name in ("f", "g")
]
TIMINGS = {"cache_n", "prompt_n", "prompt_ms", "predicted_n", "predicted_ms", "predicted_per_second"}
TIMINGS |= {"draft_n", "draft_n_accepted", "steps"}
LABELS = {
    "forerun_answers_total": ("counter", "outcome", {"stop", "length", "cancelled"}),
    "forerun_tokens_total": ("counter", "kind", {"prompt", "cached", "drafted", "generated"}),
    "forerun_queue": ("gauge", "state", {"waiting", "running"}),
    "forerun_cache_tokens": ("gauge", "state", {"running", "kept", "limit"}),
}
BUCKETS = {
    "forerun_time_to_first_token_seconds": {0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150},
    "forerun_tokens_per_second": {1, 2, 5, 10, 20, 35, 50, 100, 200, 500, 1000},
    "forerun_tokens_per_step": {1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 6, 10},
}
PROCESS = ["virtual_memory_bytes", "resident_memory_bytes", "start_time_seconds", "cpu_seconds_total"]
PROCESS += ["open_fds", "max_fds"]
ENDLESS = {"prompt": "one", "max_tokens": 150_000, "stream": True, "temperature": 0}

both_routes = pytest.mark.parametrize("route", [CHAT, COMPLETE])


@pytest.fixture(scope="module")
def server(tmp_path_factory, talker):
    folder = tmp_path_factory.mktemp("server")
    with serving(
        folder, "--model", talker, "--threads", 1, "--tree-nodes", 6, "--backend", "native", "--learn"
    ) as endpoint:
        yield endpoint
        post(endpoint, CHAT)
    assert endpoint.process.returncode == 0
    assert tables(folder), "SIGTERM did not save the table"


def body_of(route, fields):
    return ({"messages": user("one")} if route == CHAT else {"prompt": PROMPT}) | {"max_tokens": 60} | fields


def post(server, route, **fields):
    status, text = server.ask(route, body_of(route, fields))
    assert status == 200, text
    return json.loads(text)


def chunks_of(server, route, **fields):
    with contextlib.closing(server.send(route, body_of(route, fields) | {"stream": True})) as connection:
        response = connection.getresponse()
        assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream")
        *events, last = response.read().decode().removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def text_of(choice):
    return choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content") or ""


def said(server, route, **fields):
    [choice] = post(server, route, **fields)["choices"]
    return text_of(choice)


def refusal(server, route, body=None, **headers):
    """The status, type, param and code."""
    status, text = server.ask(route, body, **headers)
    error = json.loads(text)["error"]
    assert isinstance(error["message"], str)
    return status, error["type"], error["param"], error["code"]


def test_health_and_models(server, talker):
    assert json.loads(server.ask("/health")[1])["status"] == "ok"
    listing = json.loads(server.ask("/v1/models")[1])
    [model] = listing["data"]
    assert listing["object"] == "list"
    expected = {"id": talker.name, "object": "model", "owned_by": "forerun", "max_model_len": 200_000}
    assert model.items() >= expected.items()
    assert isinstance(model["created"], int)
    assert json.loads(server.ask(f"/v1/models/{talker.name}")[1]) == model


@pytest.mark.parametrize(
    ("route", "prefix", "whole", "chunk"),
    [(CHAT, "chatcmpl-", "chat.completion", "chat.completion.chunk"), (COMPLETE, "cmpl-", *["text_completion"] * 2)],
)
def test_a_reply_whole_and_streamed(server, llm, talker, route, prefix, whole, chunk):
    text = llm.generate(PROMPT, 60).text
    reply, chunks = post(server, route, temperature=0, stream=False), chunks_of(server, route, temperature=0)
    for part, kind in (reply, whole), *((part, chunk) for part in chunks):
        assert (part["object"], part["model"], type(part["created"])) == (kind, talker.name, int)
        assert part["id"].startswith(prefix)
        assert [(choice["index"], choice["logprobs"]) for choice in part["choices"]] == [(0, None)]
    [choice], deltas = reply["choices"], [part["choices"][0] for part in chunks]
    assert text_of(choice) == "".join(map(text_of, deltas)) == text
    assert [delta["finish_reason"] for delta in deltas] == [None] * (len(deltas) - 1) + [choice["finish_reason"]]
    assert choice["finish_reason"] == "length"
    assert len({part["id"] for part in [reply, *chunks]}) == 2
    if route == CHAT:
        assert choice["message"]["role"] == deltas[0]["delta"]["role"] == "assistant"


@both_routes
def test_usage_and_timings(server, route):
    long = {"messages": user("one " * 25)} if route == CHAT else {"prompt": "one " * 30}
    reply = post(server, route, temperature=0, **long)
    *chunks, last = chunks_of(server, route, temperature=0, stream_options={"include_usage": True}, **long)
    assert (last["choices"], {chunk["usage"] for chunk in chunks}) == ([], {None})
    for usage, timings in (reply["usage"], reply["timings"]), (last["usage"], last["timings"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (120, 60, 180)
        assert timings.keys() >= TIMINGS
        assert timings["cache_n"] == usage["prompt_tokens_details"]["cached_tokens"] == 120 - timings["prompt_n"]
        assert timings["predicted_n"] == 60
        assert timings["draft_n"] >= timings["draft_n_accepted"] >= 59 - timings["steps"] > 0
    assert last["timings"]["cache_n"] > reply["timings"]["cache_n"]


@both_routes
def test_the_other_stream_options(server, route):
    chunks = chunks_of(server, route, max_tokens=3, stream_options={"continuous_usage_stats": True})
    assert sorted({chunk["usage"]["completion_tokens"] for chunk in chunks}) == [0, 1, 2, 3]
    assert len({len(json.dumps(chunk)) % 32 for chunk in chunks}) == 1
    for wanted in True, False:
        chunks = chunks_of(server, route, stream_options={"include_obfuscation": wanted})
        assert {"obfuscation" in chunk for chunk in chunks} == {wanted}


@both_routes
def test_the_sampling_fields_are_python_s_options(server, llm, route):
    for name, value in SAMPLING.items():
        assert said(server, route, **SEEDED | {name: value}) == llm.generate(PROMPT, 60, **SEEDED | {name: value}).text
    assert said(server, route, seed=1, temperature=None) == llm.generate(PROMPT, 60, **SEEDED).text
    assert said(server, route, top_p=0) == llm.generate(PROMPT, 60).text
    assert said(server, route) != said(server, route)
    assert said(server, route, logit_bias={"64": 100}) == "a" * 60


@both_routes
def test_what_ends_an_answer(server, route):
    text, ends = said(server, route, **SEEDED), {"logit_bias": {str(END): 100}}
    for fields, expected in [
        ({"stop": text[9:12]}, (text[:9], 12, "stop")),
        ({"stop": ["?", text[9:12]]}, (text[:9], 12, "stop")),
        ({"stop_token_ids": [ord(text[0]) - 33]}, ("", 1, "stop")),
        ({"max_tokens": 5}, (text[:5], 5, "length")),
        (ends, ("", 1, "stop")),
        (ends | {"ignore_eos": True}, ("", 60, "length")),
    ]:
        reply = post(server, route, **SEEDED, **fields)
        [choice] = reply["choices"]
        assert (text_of(choice), reply["usage"]["completion_tokens"], choice["finish_reason"]) == expected


def test_the_limits_of_an_answer(server):
    assert len(server.complete("one").choices[0].text) == 16
    assert len(said(server, CHAT, max_tokens=None, max_completion_tokens=7)) == 7


@both_routes
def test_choice_i_has_the_seed_plus_i(server, route):
    choices = post(server, route, n=2, seed=5)["choices"]
    expected = {index: said(server, route, seed=5 + index) for index in range(2)}
    assert {choice["index"]: text_of(choice) for choice in choices} == expected


@both_routes
def test_fields_that_change_no_answer(server, route):
    fields = {"model": "any", "user": "u", "metadata": {"a": "b"}, "safety_identifier": "s", "service_tier": "auto"}
    fields |= {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "cache_prompt": True, "store": False}
    fields |= {"response_format": {"type": "text"}}
    fields |= {"modalities": ["text"]} if route == CHAT else {"best_of": 1, "suffix": ""}
    assert said(server, route, **SEEDED, **fields) == said(server, route, **SEEDED)


@both_routes
def test_prediction_and_draft(server, llm, route):
    for seed, spelled in enumerate([str, lambda text: [{"type": "text", "text": text}]], 100 + len(route)):
        text = llm.generate(PROMPT, 60, 1, seed).text
        prediction = {"type": "content", "content": spelled(text[:20] + "?" + text[21:40] + "?" + text[41:])}
        reply = post(server, route, seed=seed, prediction=prediction, draft=True)
        details = reply["usage"]["completion_tokens_details"]
        assert text_of(reply["choices"][0]) == text
        assert details["accepted_prediction_tokens"] > 10
        assert details["rejected_prediction_tokens"] > 0
    assert post(server, route, draft=False)["timings"]["draft_n"] == 0


@both_routes
def test_response_format(server, route):
    named = {"name": "answer", "description": "An answer.", "schema": SCHEMA, "strict": True}
    assert json.loads(said(server, route, response_format={"type": "json_schema", "json_schema": named})) == {"a": 1}
    closing = {str(ord("}") - 33): 100}
    assert json.loads(said(server, route, response_format={"type": "json_object"}, logit_bias=closing)) == {}


def test_a_completion_s_prompts_and_echo(server):
    def texts(prompt, **fields):
        return [choice["text"] for choice in post(server, COMPLETE, prompt=prompt, **SEEDED, **fields)["choices"]]

    [first], [second] = texts("ab"), texts("c")
    assert texts([64, 65]) == [first]
    assert texts(["ab", "c"]) == texts([[64, 65], [66]]) == [first, second]
    assert texts("ab", echo=True) == ["ab" + first]


def test_a_chat_s_logprobs(server, llm):
    def entry(token, logprob):
        return chr(token + 33), pytest.approx(logprob), [token + 33]

    def read(given):
        return given["token"], given["logprob"], given["bytes"]

    output, fields = llm.generate(PROMPT, 4, logprobs=2, **SEEDED), SEEDED | {"logprobs": True, "top_logprobs": 2}
    whole = post(server, CHAT, max_tokens=4, **fields)["choices"][0]["logprobs"]
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks_of(server, CHAT, max_tokens=4, **fields)]
    assert whole["refusal"] is None
    assert [given for part in streamed if part for given in part["content"]] == whole["content"]
    for given, token, scores in zip(whole["content"], output.token_ids, output.logprobs, strict=True):
        assert read(given) == entry(token, scores.logprob)
        assert list(map(read, given["top_logprobs"])) == [entry(*other) for other in scores.top.items()]


def test_a_completion_s_logprobs(server, llm):
    output, fields = llm.generate("one", 4, logprobs=2, **SEEDED), SEEDED | {"prompt": "one", "logprobs": 2}
    whole = post(server, COMPLETE, max_tokens=4, **fields)["choices"][0]["logprobs"]
    streamed = [chunk["choices"][0]["logprobs"] for chunk in chunks_of(server, COMPLETE, max_tokens=4, **fields)]
    tops = [{chr(token + 33): value for token, value in scores.top.items()} for scores in output.logprobs]
    for name, expected in {
        "tokens": list(output.text),
        "token_logprobs": pytest.approx([scores.logprob for scores in output.logprobs]),
        "top_logprobs": list(map(pytest.approx, tops)),
        "text_offset": [3, 4, 5, 6],
    }.items():
        assert whole[name] == [value for part in streamed if part for value in part[name]] == expected


def test_every_field_of_a_message_reaches_the_template(server):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "name": "Ann", "content": [{"type": "text", "text": "C"}, {"type": "text", "text": "D"}]},
        {"role": "assistant", "content": None, "reasoning_content": "E", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "F"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "G"}], "audio": None, "function_call": None},
        {"role": "user", "content": "H"},
    ]
    prompt = (
        'Hi<s>system: A</s><s>system: B</s><s>userAnn: C\nD</s><s>assistant: E<tool_call>\n{"name": "f", "arguments": '
        '{"a": 1}}\n</tool_call></s><s>toolc1: F</s><s>assistant: G</s><s>user: H</s><s>assistant: '
    )
    chat = post(server, CHAT, messages=messages, chat_template_kwargs={"preamble": "Hi"}, **SEEDED)
    raw = post(server, COMPLETE, prompt=prompt, **SEEDED)
    assert chat["usage"]["prompt_tokens"] == raw["usage"]["prompt_tokens"]
    assert text_of(chat["choices"][0]) == text_of(raw["choices"][0])


@pytest.mark.parametrize(("name", "chosen"), [("f", {"type": "function", "function": {"name": "f"}}), ("g", TOOLS[1])])
def test_a_tool_call_whole_and_streamed(server, name, chosen):
    fields = {"tools": TOOLS, "tool_choice": chosen, "max_tokens": 200}
    [choice] = post(server, CHAT, **fields)["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    deltas = [chunk["choices"][0] for chunk in chunks_of(server, CHAT, **fields)]
    parts = [part for delta in deltas for part in delta["delta"].get("tool_calls", ())]
    assert (deltas[-1]["finish_reason"], {part["index"] for part in parts}) == ("tool_calls", {0})
    for pieces in [call], parts:
        assert pieces[0]["id"]
        assert (pieces[0]["type"], pieces[0]["function"]["name"]) == ("function", name)
        assert json.loads("".join(piece["function"].get("arguments", "") for piece in pieces)) == {"a": 1}


def test_tool_choice_and_parallel_tool_calls(server):
    def calls(**fields):
        reply = post(server, CHAT, tools=TOOLS, max_tokens=200, logit_bias={str(END): -100}, **SEEDED, **fields)
        return len(reply["choices"][0]["message"].get("tool_calls") or ())

    assert calls(tool_choice="required") == calls(tool_choice="required", parallel_tool_calls=True) > 1
    assert calls(tool_choice="required", parallel_tool_calls=False) == 1
    plain, offered = said(server, CHAT, **SEEDED), said(server, CHAT, tools=TOOLS, **SEEDED)
    assert said(server, CHAT, tools=TOOLS, tool_choice="none", **SEEDED) == plain != offered
    assert said(server, CHAT, tools=TOOLS, tool_choice="auto", **SEEDED) == offered


def test_errors_have_openai_s_shape(server):
    invalid = "invalid_request_error"
    assert refusal(server, CHAT, "{")[:2] == (400, invalid)
    assert refusal(server, CHAT, {"messages": 5})[:3] == (400, invalid, "messages")
    assert refusal(server, COMPLETE, {"prompt": [0] * 200_000})[::3] == (400, "context_length_exceeded")
    assert refusal(server, "/v1/models", Origin="https://elsewhere.example")[:2] == (403, invalid)
    assert refusal(server, "/no/such/route")[:2] == (404, invalid)
    assert refusal(server, CHAT, "", **{"Content-Length": str(2**40)})[:2] == (413, invalid)
    assert server.ask("/v1/models", Origin="http://localhost:3000")[0] == 200


def test_metrics(server):
    post(server, CHAT, logit_bias={str(END): 100})
    with contextlib.closing(server.send(COMPLETE, ENDLESS)):
        until(lambda: server.metric("forerun_cache_tokens", state="running"))
        assert server.metric("forerun_queue", state="running") == 1
    until(lambda: server.idle and server.metric("forerun_answers_total", outcome="cancelled"))
    post(server, COMPLETE, prompt="metrics " * 10)

    def counts():
        tokens = [server.metric("forerun_tokens_total", kind=kind) for kind in ("prompt", "cached", "drafted")]
        tokens.append(server.metric("forerun_tokens_total", kind="generated"))
        answers = server.metric("forerun_answers_total", outcome="length")
        return [*tokens, answers, *(server.metric(f"{name}_count") for name in BUCKETS)]

    before, timings = counts(), post(server, COMPLETE, prompt="metrics " * 10)["timings"]
    grown = [new - old for old, new in zip(before, counts(), strict=True)]
    assert grown == [80, timings["cache_n"], timings["draft_n"], 60, 1, 1, 1, 1]
    assert (
        0 < server.metric("forerun_cache_tokens", state="kept") < server.metric("forerun_cache_tokens", state="limit")
    )

    families = text_string_to_metric_families(server.ask("/metrics")[1])
    types = {sample.name: family.type for family in families for sample in family.samples}
    for name, (kind, label, values) in LABELS.items():
        assert types[name] == kind
        assert {sample.labels[label] for sample in server.samples(name)} >= values
    for name, bounds in BUCKETS.items():
        assert types[f"{name}_sum"] == "histogram"
        assert {float(sample.labels["le"]) for sample in server.samples(f"{name}_bucket")} >= bounds | {float("inf")}
    assert types.keys() >= {f"{name}_created" for name in ("forerun_answers", "forerun_tokens", *BUCKETS)}
    if sys.platform == "linux":
        assert types.keys() >= {f"process_{name}" for name in PROCESS}


def test_the_flags_for_keys_and_limits(cli, talker, home, tmp_path, monkeypatch):
    prompts, model = tmp_path / "prompts.txt", ("--model", talker, "--quant", "q4", "--threads", 1, "--tree-nodes", 6)
    prompts.write_text("one")
    assert cli("warm", *model, "--prompts", prompts, "--api-key", "first")[0] == 0
    warmed = tables(home)
    monkeypatch.setenv("FORERUN_API_KEYS", "third,fourth")
    keys = "--api-key", "first", "--api-key", "second"
    limits = "--max-batch", 1, "--max-queue", 1, "--cache-gb", 0.03
    with serving(home, *model, *keys, *limits, "--no-learn", key="first") as server:
        for route, body in (CHAT, body_of(CHAT, {})), (COMPLETE, ENDLESS), ("/v1/models", None), ("/metrics", None):
            status, kind, _, code = refusal(server, route, body, Authorization="Bearer wrong")
            assert (status, kind, code) == (401, "authentication_error", "invalid_api_key")
        assert server.ask("/health", Authorization="")[0] == 200

        replies = [
            post(Endpoint(server.port, key), CHAT, temperature=0) for key in ("first", "second", "third", "fourth")
        ]
        assert {text_of(reply["choices"][0]) for reply in replies} == {
            load(talker, quant="q4").generate(PROMPT, 60).text
        }
        own, *others = (reply["timings"]["steps"] for reply in replies)
        assert own < min(others)  # only that key's table was warmed

        assert server.client.models.list().data[0].max_model_len < 200_000
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                stack.callback(server.send(COMPLETE, ENDLESS).close)
            until(lambda: [server.metric("forerun_queue", state=state) for state in ("running", "waiting")] == [1, 1])
            response = stack.enter_context(contextlib.closing(server.send(COMPLETE, ENDLESS))).getresponse()
            error = json.load(response)["error"]
            assert (response.status, error["type"], error["code"]) == (429, "rate_limit_error", "queue_full")
            assert response.headers["Retry-After"]
    assert tables(home) == warmed


def test_the_flags_for_the_address_and_the_drafter(tiny, home):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    expected = load(tiny, drafter="clover2", heads=HEADS, tree_nodes=3).generate(PROMPT, 60).stats
    words = "--host", "localhost", "--port", port, "--device", "cpu", "--drafter", "clover2", "--heads", HEADS
    with serving(home, "--model", tiny, "--threads", 1, "--tree-nodes", 3, *words) as server:
        assert server.port == port
        timings = post(server, CHAT, temperature=0)["timings"]
        assert (timings["steps"], timings["draft_n"]) == (expected.steps, expected.drafted_tokens)
        usage = server.chat("one", logit_bias={str(END): -100}).usage  # a chat's default is the rest of the context
        assert usage.total_tokens == 320
