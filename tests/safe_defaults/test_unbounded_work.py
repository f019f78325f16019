"""One key's requests take bounded memory, end when their client leaves, and hold up no other key."""

import json
import os
import select
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest
from support.chats import FAMILIES
from support.llama_source import templates
from support.loads import bodies_with, cpu_seconds, own_peak_mb
from support.models import edit_json, write_model
from support.servers import CHAT, COMPLETE, serving, until, user

from forerun import LLM
from forerun.core import request as core_request

WORDS = "the quick brown fox jumps over a lazy dog. "


def text_of(size):
    return WORDS * (size // len(WORDS))


@pytest.fixture
def server(tmp_path):
    model = write_model(tmp_path / "model", max_position_embeddings=8192)
    with serving(tmp_path / "home", model, "--threads", 1, "--api-key", "ann", "--api-key", "bob", key="ann") as served:
        assert served.ask(COMPLETE, {"prompt": "a"})[0] == 200
        yield served


def sending(stack, server, route, body, count):
    data = json.dumps(body)
    return [stack.enter_context(closing(server.send(route, data))) for _ in range(count)]


def test_one_key_s_tokenizing_does_not_hold_up_another_s_answer(server):
    body = {"content": text_of(300_000), "with_pieces": True}
    with ExitStack() as stack:
        connections = sending(stack, server, "/tokenize", body, 12)
        sockets = [connection.sock for connection in connections]
        select.select(sockets, [], [])  # one is answered, so all have arrived
        for _ in range(10):
            assert server.ask(COMPLETE, {"prompt": "a", "max_tokens": 1}, Authorization="Bearer bob")[0] == 200
        assert len(select.select(sockets, [], [], 0)[0]) < 6
        reply = json.load(connections[0].getresponse())
    assert "".join(token["piece"] for token in reply["tokens"]) == body["content"]


def test_tokenizing_ends_when_its_client_leaves(server):
    def cpu_seconds_once_idle():
        until(lambda: -cpu_seconds(server) + (time.sleep(0.7) or cpu_seconds(server)) < 0.05)
        return cpu_seconds(server)

    body, peak, start = {"content": text_of(2_000_000), "with_pieces": True}, own_peak_mb(server), cpu_seconds(server)
    with ExitStack() as stack:
        sending(stack, server, "/tokenize", body, 6)
        until(lambda: cpu_seconds(server) > start + 0.5)
    abandoned = cpu_seconds_once_idle() - start
    assert own_peak_mb(server) - peak < 100
    assert server.exchange("/tokenize", body | {"with_pieces": False})[2]["count"] == len(body["content"])
    assert abandoned < 2 * (cpu_seconds(server) - start - abandoned)


def test_no_route_makes_the_server_s_memory_grow_with_large_bodies(server):
    peak = own_peak_mb(server)
    for route, body in bodies_with(text_of(300_000)).items():
        with ExitStack() as stack:
            first, *_ = sending(stack, server, route, body, 8)
            assert first.getresponse().status in (200, 400), route
    until(lambda: server.idle)
    assert own_peak_mb(server) - peak < 150


def test_a_large_request_is_counted_as_a_small_one_is(server):
    """In a worker, with its own copy of the tokenizer."""
    messages = user("</s>" + text_of(20_000))
    prompt = server.exchange("/apply-template", {"messages": messages})[2]["prompt"]
    assert prompt == f"<s>user: {messages[0]['content']}</s><s>assistant: "
    _, headers, counted = server.exchange("/v1/messages/count_tokens", {"messages": messages, "novel": 1})
    assert (counted["input_tokens"], headers["X-Forerun-Unused"]) == (len(prompt) - 7, "novel")
    tokens = server.exchange("/tokenize", {"content": prompt})[2]["tokens"]
    assert server.exchange("/detokenize", {"tokens": tokens})[2]["content"] == prompt
    assert server.ask("/detokenize", {"tokens": [*tokens, 999]})[0] == 400


def test_a_key_s_bodies_are_bounded_together(server):
    body, most = json.dumps({"prompt": "a", "user": "a" * 8_000_000}).encode(), 16
    with ExitStack() as stack:
        for _ in range(most):  # each lacks its last byte
            stack.enter_context(closing(server.send(COMPLETE, body[:-1], **{"Content-Length": str(len(body))})))
        until(lambda: server.ask(COMPLETE, body)[0] == 429)
        assert server.ask(COMPLETE, body, Authorization="Bearer bob")[0] == 200
    until(lambda: server.ask(COMPLETE, body)[0] == 200)


def test_scores_of_a_prompt_are_bounded_and_shared_by_its_choices(server):
    body, peak = {"echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}, own_peak_mb(server)
    status, text = server.ask(COMPLETE, body | {"prompt": text_of(1000)})
    assert (status, "the limit is 1048576" in text) == (400, True)
    choices = server.exchange(COMPLETE, body | {"prompt": text_of(350)})[2]["choices"]
    assert own_peak_mb(server) - peak < 150
    alone = server.exchange(COMPLETE, body | {"prompt": text_of(350), "n": 1})[2]["choices"][0]["logprobs"]
    assert [one["logprobs"]["top_logprobs"][:-1] for one in choices] == [alone["top_logprobs"][:-1]] * 128


def test_a_prompt_is_scored_once_for_all_its_choices(tiny, monkeypatch):
    scored, logprobs_of = [], core_request.logprobs_of
    monkeypatch.setattr(core_request, "logprobs_of", lambda *given: scored.append(1) or logprobs_of(*given))
    first, *others = LLM(tiny).generate("ab" * 150, 0, n=9, prompt_logprobs=True).choices
    assert len(scored) == len(first.prompt_logprobs) == 299
    assert all(other.prompt_logprobs == first.prompt_logprobs and other.stats.cached_tokens > 200 for other in others)


@pytest.mark.parametrize(("flag", "limit"), [("--prediction", 16e6), ("--schema", 2**26), ("--chat-template", 2**20)])
def test_a_pipe_is_refused_at_the_limit(cli, tiny, tmp_path, flag, limit):
    os.mkfifo(pipe := tmp_path / "pipe")
    written = []

    def write():
        with suppress(BrokenPipeError), pipe.open("wb", buffering=0) as file:
            written.extend(file.write(b"a" * 100_000) for _ in range(1500))

    (writer := threading.Thread(target=write)).start()
    status, _, errors = cli("run", tiny, "hi", flag, pipe)
    writer.join()
    assert (status, "larger than the limit" in errors) == (2, True)
    assert sum(written) < limit + 2e6


@pytest.mark.parametrize(("family", "context"), [("qwen3", 8192), ("gemma4", 262_144)])
def test_very_many_messages_are_past_the_context(tmp_path, family, context):
    """Gemma 4's template takes a time that grows with the square of their number."""
    model = write_model(tmp_path / "model", max_position_embeddings=context)
    edit_json(model / "tokenizer_config.json", chat_template=templates()[FAMILIES[family].template])
    messages = [{"role": ("user", "assistant")[at % 2], "content": "a"} for at in range(49_999)]
    with serving(tmp_path / "home", model) as server:
        assert server.exchange(CHAT, {"messages": messages})[2]["error"]["code"] == "context_length_exceeded"
