"""`forerun batch`, as a process of its own: it sets the interpreter up as a server does."""

import json
import random
import subprocess
import time

import pytest
from support.batches import answers_in, request, results_in, write_lines
from support.chats import write_family
from support.models import command
from support.scripted import FAILS, say, scripted_command
from support.servers import until, user
from support.turns import SCHEMA

from forerun import LLM, InputError, storage
from forerun.batch.lines import Source
from forerun.batch.plan import Plan
from forerun.ownership import BATCH_RESULTS


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("puppet"), "qwen2.5")


@pytest.fixture
def batch(tmp_path, puppet):
    def run(lines, *flags, name="in.jsonl"):
        arguments = "batch", write_lines(tmp_path / name, lines), "--out", run.out, "-m", puppet, *flags
        done = subprocess.run(scripted_command(*arguments), capture_output=True, text=True)
        return done.returncode, done.stderr

    run.out = tmp_path / "out.jsonl"
    return run


def test_each_protocol_s_request_gets_its_reply_and_a_bad_line_its_error(batch):
    lines = [
        request("chat", say("One."), model="any", n=2),
        {"custom_id": "text", "url": "/v1/completions", "body": {"prompt": say("Two and more."), "max_tokens": 3}},
        {"custom_id": "response", "method": "post", "url": "/v1/responses", "body": {"input": say("Three.")}},
        '{"custom_id": "cut',
        request("chat", "the same id"),
        request("cold", "a", temperature=-1),
        request("long", "a" * 40_000),
        request("stream", "a", stream=True),
        {"custom_id": "vectors", "url": "/v1/embeddings", "body": {}},
        [],
    ]
    status, errors = batch(lines)
    assert (status, "3 answered, 1 of them cut off at the limit of tokens; 7 failed" in errors) == (1, True), errors
    results = sorted(results_in(batch.out), key=lambda result: result["line"])
    chat, text, response = (result["response"]["body"] for result in results[:3])
    assert [choice["message"]["content"] for choice in chat["choices"]] == ["One."] * 2
    assert (text["choices"][0]["text"], response["output"][0]["content"][0]["text"]) == ("Two", "Three.")
    assert (results[0]["unused"], "field model is not used" in errors) == (["model"], True)
    causes = "one JSON object", "that of line 1", "temperature", "tokens", "no stream", "url must be", "prompt"
    assert [cause in one["error"]["message"] for cause, one in zip(causes, results[3:], strict=True)] == [True] * 7
    assert [result["custom_id"] for result in results[3:6]] == [None, None, "cold"]


def test_plain_prompts_take_a_schema_and_a_system_message(batch, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    status, errors = batch(["one", "", "two"], "--schema", schema, "--system", say('So {"a": 1}'), name="in.txt")
    assert (status, answers_in(batch.out)) == (0, {"line-1": '{"a": 1}', "line-3": '{"a": 1}'}), errors


def test_a_mended_line_is_answered_and_nothing_else_is_made_again(batch):
    lines = [request("a", say("A")), request("b", say("B"), temperature=-1)]
    assert batch(lines)[0] == 1
    [kept] = [line for line in batch.out.read_text().splitlines() if '"A"' in line]
    status, errors = batch([lines[0], request("b", say("B")), request("c", say("C"))], "--threads", 1)
    assert (status, "(1 from an earlier run)" in errors) == (0, True)
    assert (answers_in(batch.out), kept in batch.out.read_text()) == ({"a": "A", "b": "B", "c": "C"}, True)


def test_no_answer_and_no_file_of_another_s_is_lost(batch):
    assert batch([request("a", say("A"))])[0] == 0
    before = batch.out.read_bytes()
    for lines, flags in ([request("a", say("B"))], ()), ([request("a", say("A"))], ("--temperature", 1)):
        status, errors = batch(lines, *flags)
        assert (status, "another --out" in errors, batch.out.read_bytes()) == (2, True, before)
    for foreign in b"my notes", before + b"my notes":
        batch.out.write_bytes(foreign)
        assert (batch([request("b", "a")])[0], batch.out.read_bytes()) == (2, foreign)


def test_a_fault_that_is_not_the_line_s_own_is_not_kept_as_its_result(batch):
    status, errors = batch([request("a", say(f"A{FAILS}"))])
    assert (status, "at line 1" in errors, results_in(batch.out)) == (1, True, [])


def test_kills_at_any_moment_leave_each_id_once_with_the_answer_of_an_unbroken_run(tmp_path, tiny):
    rng, out = random.Random(0), tmp_path / "out.jsonl"
    lines = [request(f"r{at}", f"text {at % 50}", temperature=1, max_tokens=rng.randint(1, 150)) for at in range(400)]
    lines.append(request("greedy", "text", max_tokens=30))
    run = command("batch", write_lines(tmp_path / "in.jsonl", lines), "-m", tiny, "--threads", 1, "--out")
    subprocess.run([*run, tmp_path / "whole.jsonl", "--drafter", "none"], check=True)
    for kills in range(4):
        size = out.stat().st_size if kills else 0
        with subprocess.Popen([*run, out]) as process:
            until(lambda: out.exists() and out.stat().st_size > size + 5000)  # noqa: B023
            time.sleep(rng.random() / 20)
            process.kill()
        out.write_bytes(out.read_bytes()[: -rng.choice([1, 2, 300])])  # as if it had been within a write
    assert out.read_bytes().count(b"\n") < len(lines)
    subprocess.run([*run, out], check=True)
    assert answers_in(out) == answers_in(tmp_path / "whole.jsonl")
    assert len(set(answers_in(out).values())) > 350
    assert answers_in(out)["greedy"] == LLM(tiny).generate(user("text"), 30).text


def test_two_batches_never_write_one_file(batch):
    with storage.appending(batch.out, BATCH_RESULTS):
        status, errors = batch([request("a", "a")])
    assert (status, "being written by another process" in errors) == (1, True)


def planned(path):
    with Source(path).opened() as lines:
        return [task.line for task in Plan(lines, "").tasks([])]


def test_lines_that_begin_alike_come_together_and_the_others_keep_their_order(tmp_path):
    documents = {name: f"{'Read this. ' * 20}{name * 900}" for name in "abc"}
    lines = [{"id": f"{name}{at}", "prompt": f"{documents[name]} {at}?"} for at in range(2) for name in "bac"]
    lines.insert(1, {"id": "other", "prompt": "Something else"})
    order = [line.custom_id for line in planned(write_lines(tmp_path / "in.jsonl", lines))]
    assert order == ["b0", "b1", "a0", "a1", "c0", "c1", "other"]


@pytest.mark.parametrize("name", ["in.txt", "in.JSONL"])
def test_a_file_as_users_save_it_gives_the_same_requests(tmp_path, name):
    lines = ["café?", "two"] if "txt" in name else ['{"Prompt": "café?"}', '{"prompt": "two"}']
    path, bodies = tmp_path / name, [json.dumps({"messages": user(text)}) for text in ("café?", "two")]
    for encoding, ending in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n"):
        path.write_bytes(ending.join(lines).encode(encoding))
        assert [line.body for line in planned(path)] == bodies
    path.write_bytes("\n".join(lines).encode("cp1252"))
    assert [("UTF-8" in line.problem, line.body) for line in planned(path)] == [(True, ""), (False, bodies[1])]
    path.write_bytes("\n".join(lines).encode("utf-16"))
    with pytest.raises(InputError, match="UTF-8"):
        planned(path)
