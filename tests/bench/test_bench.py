import json

import pytest
from support.heads import random_heads, save_heads

from forerun.backends.native.backend import NativeBackend
from forerun.bench import race
from forerun.bench.report import rows_of
from forerun.drafting.tables.store import stored_tables
from forerun.heads.design import Design
from forerun.models.checkpoint import Checkpoint
from forerun.prompts import TaskPrompt, task_prompt
from forerun.runtime.job import JobMaker


@pytest.fixture
def bench(cli, tiny, tmp_path):
    lines = [
        {"category": task, "prompt": text}
        for task, text in [("a", "one"), ("$\\b$", "two"), ("a", "three"), ("a", "one")]
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return lambda *arguments: cli(
        "bench", "--model", tiny, "--prompts", tmp_path / "p.jsonl", "--max-tokens", 30, *arguments
    )


def test_the_report(bench, tmp_path):
    status, output, _ = bench(
        "--drafters",
        "lookup, Recycling:9,auto",
        "--temperature",
        0.5,
        "--batch",
        2,
        "--json",
        tmp_path / "r.json",
        "--plot",
        tmp_path / "r.PNG",
    )
    report = json.loads((tmp_path / "r.json").read_text())
    overall = {row["drafter"]: row for row in report["results"] if row["task"] == "overall"}
    assert (status, report["all_equal"], list(overall)) == (0, True, ["none", "lookup", "recycling:9", "auto"])
    assert (overall["none"]["prompts"], overall["none"]["tokens_per_step"], overall["none"]["speed_up"]) == (3, 1, 1)
    assert 7 < overall["recycling:9"]["nodes_per_step"] <= 9
    assert report["machine"]["cpu"] in output
    assert output.count("yes 3/3") == 4
    assert (tmp_path / "r.PNG").read_bytes().startswith(b"\x89PNG")


def test_it_times_conversations_with_their_tools_and_a_schema(bench, tmp_path, monkeypatch):
    asked, jobs = [], JobMaker.jobs
    monkeypatch.setattr(JobMaker, "jobs", lambda maker, request: asked.append(request) or jobs(maker, request))
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    lines = [
        {"messages": [*turns, {"role": "assistant", "content": "left out"}]},
        {"Conversations": [{"from": "human", "value": "d"}], "category": "other"},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "schema.json").write_text(json.dumps(schema := {"type": "string", "minLength": 20}))
    status, output, _ = bench("--schema", tmp_path / "schema.json")
    assert (status, output.count("yes 2/2")) == (0, 2)
    assert [request.prompts[0].messages for request in asked[::2]] == [
        turns,
        [{"from": "human", "value": "d", "role": "user", "content": "d"}],
    ]
    assert all(request.schema == schema for request in asked)
    assert "line 1 of the prompts: a conversation needs the chat template" in bench("--raw")[2]
    with_tools = task_prompt({"messages": turns, "tools": [{"type": "function", "function": {"name": "look"}}]}, 1)
    assert [tool.name for tool in with_tools.prompt().tools.offered] == ["look"]


def test_a_changed_token_fails_the_run(bench, monkeypatch):
    forward = NativeBackend.forward

    def inexact(backend, work):
        result = forward(backend, work)
        return result._replace(logits=-result.logits) if len(result.logits) > 1 else result

    monkeypatch.setattr(NativeBackend, "forward", inexact)
    status, output, errors = bench("--drafters", "recycling:4")
    assert status == 1
    assert "NO 0/3" in output
    assert "changed the tokens" in errors


def test_no_drafter_has_seen_a_timed_prompt(bench, cli, tiny, tmp_path):
    def steps(*arguments):
        bench("--drafters", "auto:6", "--json", tmp_path / "r.json", *arguments)
        return json.loads((tmp_path / "r.json").read_text())["results"][-1]["tokens_per_step"]

    cold = steps()
    assert not stored_tables()
    cli("warm", "--model", tiny, "--prompts", tmp_path / "p.jsonl")
    assert steps() == steps("--warm-up", tmp_path / "p.jsonl") == cold
    (tmp_path / "other.txt").write_text("four\nfive\nsix")
    assert steps("--warm-up", tmp_path / "other.txt") != cold


def test_tasks_take_turns():
    prompts = [TaskPrompt(task, f"{task}{number}", 0) for task in "ab" for number in range(6)]
    assert [[prompt.text for prompt in batch] for batch in race.batches(prompts, 3, 2)] == [
        ["a0", "a2"],
        ["b0", "b2"],
        ["a4"],
        ["b4"],
    ]


def test_the_overall_speed_up_weighs_tasks_by_their_time():
    tallies = {
        "none": {"a": race.Tally(tokens=10, seconds=10), "b": race.Tally(tokens=10, seconds=10), "c": race.Tally()},
        "auto": {"a": race.Tally(tokens=10, seconds=1), "b": race.Tally(tokens=10, seconds=9), "c": race.Tally()},
    }
    assert [row["speed_up"] for row in rows_of(tallies) if row["drafter"] == "auto"] == [10, 10 / 9, None, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--drafters", "oracle"],
        ["--drafters", "auto:x"],
        ["--batch", 0],
        ["--per-task", 0],
        ["--json", "missing/r.json"],
        ["--plot", "r.doc"],
    ],
    ids=str,
)
def test_bad_options_are_refused_before_the_race(bench, home, arguments):
    status, output, errors = bench(*arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert not home.exists()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_heads_race_alone_and_with_auto(bench, tiny, tmp_path, backend):
    save_heads(tmp_path / "heads", Checkpoint(tiny), random_heads(Checkpoint(tiny), Design("medusa")))
    heads = "--heads", tmp_path / "heads"
    assert bench(*heads, "--backend", backend, "--json", tmp_path / "out.json")[0] == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["backend"] == backend
    assert {row["drafter"] for row in report["results"]} == {"none", "auto", "medusa", "auto+medusa"}
    assert "no drafter uses the heads" in bench(*heads, "--drafters", "auto")[2]
    assert "needs --heads of the architecture 'clover'" in bench(*heads, "--drafters", "auto+clover")[2]
    assert "one folder for each architecture" in bench(*heads, *heads)[2]
