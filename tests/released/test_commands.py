"""Every command, flag, exit status and environment variable of release 0.1.0. `serve` is in test_server.py."""

import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib import metadata

import pytest
from released.common import DEFAULT_MODEL, HEADS, SAMPLING, SEEDED, load, tables, user, weights
from safetensors.numpy import load_file
from support.hub_mirror import mirror
from support.models import command, edit_json, forerun

from forerun import InputError

COMMANDS = ["run", "chat", "serve", "bench", "warm", "train", "table", "weights", "info"]
ROW = {"task", "drafter", "prompts", "equal", "tokens", "tokens_per_step", "nodes_per_step", "tokens_per_second"}
ROW |= {"speed_up", "outside_model", "prompt_tokens_per_second"}


def flags(**options):
    """`top_k=3` is `--top-k 3`, True is a switch, and a list repeats its flag."""
    words = []
    for name, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            words += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
    return words


@pytest.fixture
def call(cli, talker, monkeypatch):
    """A command on the talker, with its status, output and errors."""

    def run(*words, stdin="", **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()), "utf-8"))
        return cli(*words, *flags(**{"model": talker, "threads": 1} | options))

    return run


def succeeded(result):
    status, output, errors = result
    assert status == 0, errors
    return output


@pytest.fixture(params=["run", "chat"])
def say(request, call):
    """The answer to "one"."""
    words, stdin = (["run", "one"], "") if request.param == "run" else (["chat"], "one\n")
    return lambda **options: succeeded(call(*words, stdin=stdin, **options)).removesuffix("\n")


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(f"prompt {number}" for number in range(12)))
    return path


@pytest.fixture
def bench(call, prompts, tmp_path, monkeypatch):
    """The report of a run."""
    monkeypatch.setattr("cpuinfo.get_cpu_info", lambda: {"brand_raw": "a CPU"})  # which takes a second

    def run(**options):
        given = {"prompts": prompts, "json": tmp_path / "report.json"} | options
        assert "overall" in succeeded(call("bench", **given))
        return json.loads(given["json"].read_text())

    return run


def overall(report):
    return {row["drafter"]: row for row in report["results"] if row["task"] == "overall"}


@pytest.fixture
def train(call, prompts, tmp_path):
    """The folder of a short run's heads."""

    def run(out, **options):
        succeeded(call("train", **{"prompts": prompts, "out": tmp_path / out, "max_tokens": 8} | options))
        return tmp_path / out

    return run


@pytest.fixture(params=["run", "chat", "bench", "warm", "train"])
def any_command(request, call, prompts, tmp_path, bench):
    """A short run of each command that loads a model."""
    training = ["--prompts", prompts, "--out", tmp_path / "heads", "--tokens", 50, "--epochs", 1]
    words = {"run": ["one"], "chat": [], "train": training}.get(request.param, ["--prompts", prompts])
    return lambda **options: call(request.param, *words, stdin="one\n" * (not words), max_tokens=4, **options)


def test_the_flags_that_choose_a_model(any_command, talker, tmp_path, home):
    bare = shutil.copytree(talker, tmp_path / "bare")
    edit_json(bare / "tokenizer_config.json", chat_template=None)
    for refused in {"threads": 10**9}, {"device": "abacus"}, {"backend": "torch", "quant": "q4"}:
        assert any_command(**refused)[0] == 2, refused
    succeeded(any_command(model=bare, raw=True, backend="NATIVE", device="CPU", quant="Q4"))
    assert [bool(re.match("bare.*q4", name)) for name in weights(home)] == [True]


def test_an_answer_s_defaults_and_limit(say, llm):
    assert say() == llm.generate(user("one"), 1024).text
    assert say(max_tokens=7, backend="auto", drafter="auto") == llm.generate(user("one"), 7).text


@pytest.mark.parametrize("quant", ["none", "q8", "q4"])
def test_quant(say, talker, home, quant):
    assert say(quant=quant, max_tokens=60) == load(talker, quant=quant).generate(user("one"), 60).text
    assert len(weights(home)) == 1


def test_the_torch_back_end_converts_nothing(say, home):
    assert len(say(backend="torch", device="cpu", max_tokens=5)) == 5
    assert not weights(home)


def test_the_sampling_flags_are_python_s_options(say, llm):
    for name, value in SAMPLING.items():
        options = SEEDED | {name: value, "max_tokens": 60}
        assert say(**options) == llm.generate(user("one"), **options).text, name
    text = llm.generate(user("one"), **SEEDED).text
    assert say(**SEEDED, stop=[text[9:12], "?"]) == say(**SEEDED, stop=["?", text[9:12]]) == text[:9]


def test_system_and_raw(say, llm):
    system = [{"role": "system", "content": "Be brief."}, *user("one")]
    assert say(system="Be brief.", max_tokens=60) == llm.generate(system, 60).text
    assert say(raw=True, max_tokens=60) == llm.generate("one", 60).text


@pytest.mark.parametrize(
    ("options", "colours"),
    [
        ({"drafter": "none"}, set()),
        ({"drafter": "recycling", "tree_nodes": 1}, set()),
        ({"drafter": "Recycling", "tree_nodes": 6}, {"32"}),
        ({"drafter": "lookup", "tree_nodes": 6}, {"36"}),
    ],
)
def test_explain_shows_the_drafter_s_colour(say, options, colours):
    text = say(explain=True, max_tokens=128, **options)
    assert set(re.findall(r"\x1b\[(3[1-7])m", text)) == colours


def test_heads(say, tiny):
    assert "\x1b[33m" in say(model=tiny, explain=True, max_tokens=128, drafter="clover2", heads=HEADS, tree_nodes=6)


def test_no_learn(say, home):
    say(no_learn=True, max_tokens=60, tree_nodes=6)
    assert not tables(home)
    say(max_tokens=60, tree_nodes=6)
    assert not tables(home)
    say(learn=True, max_tokens=60, tree_nodes=6)
    assert tables(home)


def test_run_reads_a_prediction(call, llm, tmp_path):
    (tmp_path / "old.txt").write_text(llm.generate(user("one"), 60, **SEEDED).text)
    options = SEEDED | {"max_tokens": 60, "tree_nodes": 6, "explain": True}
    assert "\x1b[35m" in succeeded(call("run", "one", prediction=tmp_path / "old.txt", **options))


@pytest.mark.parametrize("words", [[], ["-"]])
def test_run_reads_standard_input_less_one_newline(call, llm, words):
    status, output, errors = call("run", *words, stdin="one\ntwo\n", max_tokens=60)
    assert (status, output) == (0, llm.generate(user("one\ntwo"), 60).text + "\n")
    assert "tokens/s" in errors


def test_chat_remembers_until_clear_and_ends_at_exit(call, llm):
    first = llm.generate(user("one"), 30).text
    second = llm.generate([*user("one"), {"role": "assistant", "content": first}, *user("two")], 30).text
    output = succeeded(call("chat", stdin="one\ntwo\n/clear\none\n/exit\nthree\n", max_tokens=30))
    assert output.split() == [first, second, first]


def test_the_report_of_bench(bench, talker, tmp_path):
    report = bench(per_task=1, plot=tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    expected = {"version": 1, "model": str(talker), "backend": "native", "quant": "q8", "all_equal": True}
    assert report.items() >= expected.items()
    assert report["machine"].keys() >= {"cpu", "summary", "isa", "threads", "weights_gb", "bandwidth_gb_per_s"}
    assert report["machine"]["threads"] == 1
    assert report["step_seconds"].keys() >= {"1", "2", "3", "4", "5", "6", "8", "12", "16", "32"}
    settings = dict.fromkeys(SAMPLING, 0) | {"top_p": 1, "repetition_penalty": 1, "max_tokens": 128, "stop": []}
    assert report["settings"].items() >= (settings | {"batch": 1, "warm_up_prompts": 0, "raw": False}).items()
    rows = report["results"]
    assert [(row["task"], row["drafter"]) for row in rows] == [
        (task, drafter) for task in ("prompts", "overall") for drafter in ("none", "auto")
    ]
    assert all(row.keys() >= ROW for row in rows)
    plain = {"prompts": 1, "equal": 1, "tokens": 127, "tokens_per_step": 1, "nodes_per_step": 1, "speed_up": 1}
    assert rows[0].items() >= plain.items()


def test_the_settings_of_bench(bench, tmp_path):
    (tmp_path / "others.txt").write_text("prompt 0\nanother\nand another\n")
    settings = SAMPLING | {"max_tokens": 10, "stop": ["?", "!"], "batch": 2, "raw": True}
    report = bench(per_task=4, warm_up=tmp_path / "others.txt", **settings)
    assert report["settings"].items() >= (settings | {"warm_up_prompts": 2}).items()
    assert overall(report)["auto"]["equal"] == 4


def test_the_drafters_of_bench(bench, train, tiny):
    short = {"model": tiny, "per_task": 1, "max_tokens": 60}
    rows = overall(bench(drafters="lookup,recycling:9,auto+clover2", heads=HEADS, tree_nodes=3, **short))
    assert list(rows) == ["none", "lookup", "recycling:9", "auto+clover2"]
    assert 1 < rows["auto+clover2"]["nodes_per_step"] <= 3 < rows["recycling:9"]["nodes_per_step"] <= 9
    assert list(overall(bench(drafter="lookup", **short))) == ["none", "lookup"]
    both = [HEADS, train("medusa", model=tiny, arch="medusa", tokens=50, epochs=1)]
    assert list(overall(bench(heads=both, **short))) == [
        "none",
        "auto",
        "clover2",
        "auto+clover2",
        "medusa",
        "auto+medusa",
    ]


def test_the_forms_of_a_file_of_prompts(bench, tmp_path):
    lines = [
        {"question_id": 81, "category": "writing", "turns": ["one", "more"]},
        {"question_id": 241, "category": "summary", "turns": ["two"]},
        {"Prompt": "three", "category": "edit", "prediction": "four"},
        {"prompt": "five"},
    ]
    (tmp_path / "forms.jsonl").write_text("\n\n".join(map(json.dumps, lines)))
    report = bench(prompts=tmp_path / "forms.jsonl", max_tokens=4)
    assert {row["task"] for row in report["results"]} == {"chat", "summary", "edit", "prompts", "overall"}


def test_bench_and_warm_have_prompts_of_their_own(bench, call, home):
    assert bench(prompts=[], per_task=1)["settings"]["max_tokens"] == 64
    assert not tables(home)
    succeeded(call("warm", max_tokens=2))
    assert tables(home)


def test_warm_fills_the_table_and_resumes(call, talker, prompts, home):
    def steps():
        outputs = load(talker, tree_nodes=6).generate_batch([user(line) for line in prompts.read_text().split("\n")])
        return sum(output.stats.steps for output in outputs)

    cold = steps()
    succeeded(call("warm", prompts=prompts, tree_nodes=6))
    stored = tables(home)
    assert steps() < cold
    succeeded(call("warm", prompts=prompts, max_tokens=192))
    assert tables(home) == stored
    assert call("warm", prompts=prompts, tree_nodes=-5)[0] == 2


def test_the_files_of_train_and_its_defaults(train, talker):
    folder = train("heads", arch="clover2", tokens=1000, batch_tokens=100)
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    design = json.loads((folder / "heads.json").read_text())
    assert design.items() >= {"architecture": "clover2", "depth": 3, "without": []}.items()
    assert design.keys() >= {"version", "model"}
    assert design["model"].keys() >= {"name", "fingerprint"}
    report = json.loads((folder / "training.json").read_text())
    assert report.keys() >= {"tokens", "answer_tokens", "passages", "epochs", "steps", "seconds", "held_out", "curve"}
    assert report["held_out"].keys() >= {"top_1", "top_5", "positions"}
    assert report["curve"][0].keys() >= {"tokens", "top_1", "top_5", "positions"}
    assert 1000 <= report["tokens"] < 5000
    assert report["answer_tokens"] <= 8 * report["passages"]
    assert report["epochs"] == pytest.approx(3, abs=0.9)
    assert load(talker, drafter="clover2", heads=folder, tree_nodes=3).generate("one").stats.drafted_tokens


@pytest.mark.parametrize(
    ("arch", "without"),
    [("medusa", []), ("clover", ["attention-decoder", "augmenting-block"]), ("clover", ["regressive-connection"])],
)
def test_train_makes_each_design_from_conversations(train, call, tmp_path, arch, without):
    openai = {"messages": [*user("one"), {"role": "assistant", "content": "a finished answer"}]}
    share_gpt = {"conversations": [{"from": "human", "value": "two"}, {"from": "gpt", "value": "and another one"}]}
    (tmp_path / "talks.jsonl").write_text("\n".join(map(json.dumps, [openai, share_gpt, {"prompt": "three"}])))
    options = {"arch": arch, "without": without, "depth": 2, "vocabulary": 32, "minutes": 0.002}
    folder = train("heads", prompts=tmp_path / "talks.jsonl", **options)
    design = json.loads((folder / "heads.json").read_text())
    assert design.items() >= {"architecture": arch, "depth": 2, "without": without}.items()
    assert len(load_file(folder / "heads.safetensors")["vocabulary"]) == 32
    succeeded(call("run", "one", drafter=arch, heads=folder, max_tokens=8))


def test_the_flags_of_train_s_optimiser(train, tmp_path):
    def trained(out, **options):
        folder = train(out, arch="clover", features=tmp_path / "features", tokens=200, epochs=1, **options)
        zeros = sum(not values.any() for values in load_file(folder / "heads.safetensors").values())
        return zeros, json.loads((folder / "training.json").read_text())

    # Output layers start as zeros, and at this rate stay so.
    idle, report = trained("idle", learning_rate=1e-12)
    assert any((tmp_path / "features").iterdir())
    assert report["epochs"] < 2
    assert trained("copied", learning_rate=1e-12, copy_layer=True)[0] < idle
    zeros, small = trained("small", batch_tokens=40)
    assert zeros < idle
    assert small["steps"] > report["steps"]


@pytest.mark.parametrize(("name", "stored"), [("table", tables), ("weights", weights)])
def test_stored_files_are_listed_and_cleared(cli, call, talker, tiny, home, name, stored):
    for model in talker, tiny:
        succeeded(call("run", "one", model=model, learn=True, max_tokens=60, tree_nodes=6))
    of_talker, of_tiny = sorted(stored(home))

    def listed(*words):
        output = succeeded(cli(*words))
        return [file for file in (of_talker, of_tiny) if file in output]

    assert listed(name, "info") == [of_talker, of_tiny]
    assert listed(name, "info", "--model", tiny) == [of_tiny]
    succeeded(cli(name, "clear", "--model", tiny))
    assert list(stored(home)) == [of_talker]
    succeeded(cli(name, "clear"))
    assert not stored(home)


def test_info(cli, llm, home):
    output = succeeded(cli("info"))
    assert all(fact in output for fact in (metadata.version("numpy"), str(home), *weights(home)))


def test_forerun_isa_chooses_the_kernels(bench, talker, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "scalar")
    assert bench(per_task=1, max_tokens=4)["machine"]["isa"] == "scalar"
    monkeypatch.setenv("FORERUN_ISA", "abacus")
    with pytest.raises(InputError):
        load(talker)


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_help(cli, capsys, flag):
    def shown(*words):
        with pytest.raises(SystemExit) as ended:
            sys.exit(cli(*words, flag)[0])
        assert not ended.value.code
        return capsys.readouterr().out

    overview = shown()
    for name in COMMANDS:
        assert name in overview
        assert name in shown(name)
    assert "8000" in shown("serve")  # the default port, which a test may not take


def test_failures_have_their_status_and_one_line(call, tmp_path):
    for expected, (status, output, errors) in [
        (2, call("run", "")),
        (2, call("run", "one", temperature="warm")),
        (2, call("bench", prompts=tmp_path / "missing.txt")),
        (1, call("run", "one", model=tmp_path)),
    ]:
        assert (status, output, len(errors.splitlines())) == (expected, "", 1)


@pytest.mark.parametrize(
    ("end", "status"), [(lambda run: run.send_signal(signal.SIGINT), 130), (lambda run: run.stdout.close(), 141)]
)
def test_the_status_after_ctrl_c_and_a_closed_pipe(talker, end, status):
    words = command("run", "one", *flags(model=talker, threads=1, max_tokens=150_000, backend="native"))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
    with subprocess.Popen(words, **pipes) as process:
        signal.signal(signal.SIGINT, previous)
        try:
            assert process.stdout.read(1)
            end(process)
            assert process.wait(60) == status
        finally:
            process.kill()


def test_the_installed_script_is_the_command(capsys):
    [script] = {entry.load() for entry in metadata.entry_points(group="console_scripts", name="forerun")}
    assert script(["table", "info"]) == 0
    assert capsys.readouterr().out


@pytest.fixture
def hub(talker, tmp_path, monkeypatch):
    """A mirror on loopback whose default model is the talker. Yields the Authorization of each request for a file."""
    seen = []

    def respond(path, headers):
        match = re.fullmatch(f"/{DEFAULT_MODEL}/resolve/\\w+/([\\w.]+)", path)
        if match:
            seen.append(headers["Authorization"])
        return talker / match[1] if match and (talker / match[1]).is_file() else 404

    with mirror(respond) as port:
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield seen


def test_the_default_model_comes_from_the_hub_that_the_environment_names(hub, llm, tmp_path, monkeypatch, home):
    words, answer = ("run", "one", "--max-tokens", 9, "--quant", "q8"), llm.generate(user("one"), 9).text + "\n"
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    status, output, errors = forerun(*words)
    assert (status, output) == (0, answer), errors
    assert "model.safetensors" not in errors
    assert set(hub) == {"Bearer made-up"}
    assert list((tmp_path / "hub").rglob("model.safetensors"))
    assert list((home / "models").iterdir())

    hub.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("FORERUN_HOME")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert succeeded(forerun(*words)) == answer
    assert not hub
    assert weights(tmp_path / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "forerun")
