"""What a request leaves out is filled in as its sender expects, and what it cannot get is refused."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from support.gguf_models import write_gguf
from support.models import command, write_model
from support.ollama_store import add_to_ollama
from support.scripted import say, scripted, write_scripted
from support.servers import CHAT, COMPLETE, serving, user

from forerun import LLM, InputError

ADVICE = {"temperature": 0.6, "top_k": 3}
OLLAMA = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
LIMIT = {"seed": 1, "max_tokens": 30}
ROUTES = {
    CHAT: lambda options: ({"messages": user("a")} | options, ["choices", 0, "message", "content"]),
    "/v1/responses": lambda options: ({"input": "a"} | options, ["output", 0, "content", 0, "text"]),
    "/v1/messages": lambda options: ({"messages": user("a")} | options, ["content", 0, "text"]),
    "/completion": lambda options: ({"prompt": "<s>user: a</s><s>assistant: "} | options, ["content"]),
    "/api/chat": lambda options: ({"messages": user("a"), "stream": False, "options": options}, ["message", "content"]),
    "/api/generate": lambda options: ({"prompt": "a", "stream": False, "options": options}, ["response"]),
}


def text_of(server, route, **options):
    body, path = ROUTES[route](LIMIT | options)
    reply = server.exchange(route, body)[2]
    for step in path:
        reply = reply[step]
    return reply


def expected(model, **options):
    return LLM(model).generate(user("a"), **LIMIT | options).text


def advising(folder, **advice):
    (write_model(folder) / "generation_config.json").write_text(json.dumps(advice))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny):
    with serving(tmp_path_factory.mktemp("served"), tiny, "--threads", 1) as served:
        yield served


@pytest.mark.parametrize("sampling", ["model", "fixed"])
def test_each_protocol_follows_the_model_s_advice_unless_that_is_turned_off(tmp_path, tiny, sampling):
    flags = ["--sampling", "fixed"] * (sampling == "fixed")
    with serving(tmp_path / "served", advising(tmp_path / "model", **ADVICE), "--threads", 1, *flags) as server:
        for route in ROUTES:
            advised = OLLAMA | ADVICE if route.startswith("/api") else ADVICE
            options = advised if sampling == "model" else {"temperature": 1}
            assert text_of(server, route) == expected(tiny, **options), route
            assert text_of(server, route, top_k=9) == expected(tiny, **options | {"top_k": 9}), route
        echoed = server.exchange("/v1/responses", {"input": "a"} | LIMIT)[2]["temperature"]
        assert echoed == (0.6 if sampling == "model" else 1)


def test_without_advice_ollama_s_routes_have_ollama_s_defaults(server, tiny):
    for route in ROUTES:
        assert text_of(server, route) == expected(tiny, **OLLAMA if route.startswith("/api") else {"temperature": 1})


@pytest.mark.parametrize(
    ("advice", "options"),
    [
        (ADVICE, ADVICE),
        ({"do_sample": True}, {"temperature": 1}),
        ({"top_k": 3.0}, {"temperature": 1, "top_k": 3}),
        ({"temperature": 0.6, "top_k": -1}, {"temperature": 0.6}),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 2}, {"repetition_penalty": 2}),
    ],
)
def test_the_terminal_follows_advice_and_python_stays_greedy(cli, tiny, tmp_path, advice, options):
    model = advising(tmp_path / "model", **advice)
    assert cli("run", model, "a", "--no-stdin", "--seed", 1, "--max-tokens", 30)[1] == expected(tiny, **options) + "\n"
    assert expected(model) == expected(tiny, temperature=0)


def test_ollama_s_penalty_looks_back_only_as_far_as_it_does_in_ollama(tmp_path):
    file, prompt = write_gguf(tmp_path / "m.gguf"), [*range(256), *[7] * 64]
    layers = {"model": file.read_bytes(), "params": b'{"temperature": 0, "repeat_penalty": 9}'}
    add_to_ollama(Path(os.environ["OLLAMA_MODELS"]), "registry.ollama.ai/library/m/1b", **layers)
    penalised = LLM("m:1b", sampling="model", tree_nodes=4).generate(prompt[192:], 9, logit_bias={200: 30})
    # 200 is in the prompt, but not among its last 64 tokens. Once it has come, the penalty outweighs most of the bias.
    plain = LLM(file).generate(prompt[192:], 9, logit_bias={200: 30}, repetition_penalty=9, repetition_window=64)
    whole = LLM(file).generate(prompt[192:], 9, logit_bias={200: 30}, repetition_penalty=9)
    assert penalised.token_ids == plain.token_ids != whole.token_ids
    assert penalised.token_ids[0] == 200


def test_a_seed_of_minus_one_is_random(server, tiny):
    for route in ROUTES:
        assert text_of(server, route, seed=-1) != text_of(server, route, seed=-1), route
    assert expected(tiny, temperature=1, seed=-1) != expected(tiny, temperature=1, seed=-1)


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def anthropic_result(content):
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": content}
    return {"messages": [*user("a"), {"role": "assistant", "content": [call]}, *user([result])]}


@pytest.mark.parametrize(
    ("route", "given", "meant"),
    [
        ("/v1/messages", {"messages": [*user("12"), *user("34")]}, {"messages": user("12\n\n34")}),
        ("/v1/messages", {"messages": user(parts("12", "34"))}, {"messages": user("12\n34")}),
        ("/v1/messages", {"messages": user(parts("12 ", "34"))}, {"messages": user("12 34")}),
        ("/v1/messages", anthropic_result(parts("12", "34")), anthropic_result("12\n34")),
        (
            "/v1/messages",
            {"messages": user("a"), "system": parts("x-anthropic-billing-header: cch=1;", "12", "34")},
            {"messages": user("a"), "system": "12\n34"},
        ),
        (CHAT, {"messages": user(parts("12", "34"))}, {"messages": user("12\n34")}),
        ("/v1/responses", {"input": user(parts("12", "34", kind="input_text"))}, {"input": "12\n34"}),
    ],
)
def test_texts_do_not_run_together(server, route, given, meant):
    def prompt_and_answer(body):
        status, _, reply = server.exchange(route, body | {"max_tokens": 9, "temperature": 0})
        assert status == 200, reply
        usage, said = reply["usage"], reply.get("content") or reply.get("choices") or reply["output"][0]["content"]
        return usage.get("total_tokens") or usage["input_tokens"] + usage["cache_read_input_tokens"], said

    assert prompt_and_answer(given) == prompt_and_answer(meant)


def test_a_model_that_cannot_fill_in_says_so(server, tiny):
    for route, body in {
        "/infill": {"input_prefix": "a", "input_suffix": "b", "n_predict": 2},
        COMPLETE: {"prompt": "a", "suffix": "b"},
        "/api/generate": {"prompt": "a", "suffix": "b"},
    }.items():
        status, text = server.ask(route, body)
        assert (status, "no fill-in-the-middle tokens" in text) == (400, True)
    with pytest.raises(InputError, match="no fill-in-the-middle tokens"):
        LLM(tiny).generate("a", suffix="b")


@pytest.fixture
def thinker(tmp_path):
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>"
    with scripted():
        yield write_scripted(tmp_path / "thinker", template, tags=["<think>", "</think>"], words=False)


def test_the_default_limit_counts_the_answer_alone(thinker):
    thought, answer = "abcdefgh" * 30, "12345678" * 20
    asked = user(f"{thought} {answer} " + say(f"<think>{thought}</think>{answer}"))
    for settings in {"drafter": "none"}, {"drafter": "lookup", "tree_nodes": 8}:
        llm = LLM(thinker, **settings)
        output = llm.generate(asked)
        assert (output.reasoning, output.text, output.finish_reason) == (thought, answer[:128], "length")
        assert "".join(llm.stream(asked)) == llm.generate_batch([asked])[0].text == output.text
        assert len(llm.generate(asked, 128).token_ids) == 128
    assert output.stats.tokens_per_step > 4  # so the thought and the answer ended inside steps


def test_so_does_the_terminal_s(cli, thinker):
    asked = say(f"<think>{'a' * 1100}</think>Hi")
    assert cli("run", thinker, asked, "--no-stdin", "--drafter", "lookup", "--tree-nodes", 64)[:2] == (0, "Hi\n")


@pytest.mark.parametrize(
    ("schema", "answer", "flags"),
    [
        ({"type": "object"}, '{"a": "long text"}', ["--max-tokens", 9]),
        ({"type": "object"}, '{"a": "long text"}', ["--stop", "text"]),
        ({"type": "integer"}, "12345", ["--max-tokens", 3]),
    ],
)
def test_json_that_is_cut_off_is_a_failure(cli, thinker, tmp_path, schema, answer, flags):
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    asked = "run", thinker, say(answer), "--no-stdin", "--schema", path
    assert cli(*asked)[:2] == (0, answer + "\n")
    status, _, errors = cli(*asked, *flags)
    assert (status, "cannot be parsed" in errors) == (1, True)


def start_run(model, stdin, *flags):
    arguments = command("run", model, "Sum up", "--max-tokens", 1, *flags)
    return subprocess.Popen(arguments, stdin=stdin, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def prompt_of(text):
    return f"prompt of {len(f'user: {text}assistant: ') + 3} tokens"


def test_a_slow_pipe_is_read_to_its_end_and_the_wait_is_named(tiny):
    with start_run(tiny, subprocess.PIPE) as process:
        assert "waiting" in next(line for line in process.stderr if "--no-stdin" in line)
        process.stdin.write("my notes\n")
        process.stdin.close()
        assert prompt_of("my notes\n\nSum up") in process.stderr.read()
    assert process.returncode == 0


@pytest.mark.parametrize(("flags", "text"), [([], "Sum up"), (["--stdin"], "my notes\n\nSum up")])
def test_a_socket_is_read_only_when_asked(tiny, flags, text):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"my notes")
        if flags:
            ours.shutdown(socket.SHUT_WR)
        errors = start_run(tiny, theirs, *flags).communicate(timeout=60)[1]
    assert (prompt_of(text) in errors, "only --stdin reads" in errors) == (True, not flags)
