"""`forerun train`, end to end on a tiny model."""

import json
import os
import random
import socket
import subprocess
import time

import pytest
from support.families import saved, tiny_model
from support.gguf_models import WIDE, mixed, write_gguf
from support.models import command, write_model

from forerun import LLM, storage
from forerun.train import fit


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    generator, path = random.Random(0), tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("\n".join("".join(generator.choices("abcdefgh ", k=6)) for _ in range(150)))
    return path


@pytest.fixture
def arguments(tiny, prompts, tmp_path):
    def arguments(*more, out="heads"):
        usual = ["--threads", 1, "--max-tokens", 30, "--batch-tokens", 200, "--device", "cpu"]
        usual += [] if "--arch" in more else ["--arch", "clover2"]
        return ["train", "--model", tiny, "--prompts", prompts, "--out", tmp_path / out, *usual, *more]

    return arguments


def report_of(folder):
    return json.loads((folder / "training.json").read_text())


def test_trained_heads_guess_right_when_decoding(cli, arguments, tmp_path):
    """A slip of one position between training and decoding would leave them near one token a step."""

    def sure_of_the_last_token_alone(tensors):
        tensors["lm_head.weight"] *= 8
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.o_proj.weight"].fill(0)

    tiny = write_model(tmp_path / "model", edit=sure_of_the_last_token_alone)
    status, table, errors = cli(*arguments("--model", tiny, "--tokens", 3000, "--epochs", 3, "--learning-rate", 0.005))
    assert status == 0, errors
    heads = tmp_path / "heads"
    assert sorted(path.name for path in heads.iterdir()) == [
        "curves.png",
        "heads.json",
        "heads.safetensors",
        "training.json",
    ]
    assert (heads / "curves.png").read_bytes().startswith(b"\x89PNG")
    report = report_of(heads)
    assert table.splitlines()[1].split()[1] == f"{report['held_out']['top_1'][0]:.1%}"
    assert all(
        after > before + 0.5
        for before, after in zip(report["curve"][0]["top_1"], report["held_out"]["top_1"], strict=True)
    )

    llm = LLM(tiny, drafter="clover2", tree_nodes=4, threads=1, heads=heads)
    outputs = llm.generate_batch(
        [[{"role": "user", "content": text}] for text in ("a bag", "fed", "cab")], max_tokens=30
    )
    assert sum(output.stats.decoded_tokens for output in outputs) > 2.5 * sum(output.stats.steps for output in outputs)
    assert "already holds trained heads" in cli(*arguments())[2]


def test_architectures_share_features_and_take_the_same_steps(cli, arguments, tmp_path):
    shared = "--features", tmp_path / "features", "--tokens", 600, "--epochs", 1
    assert cli(*arguments(*shared, "--arch", "medusa", out="a"))[0] == 0
    stamps = {path: path.stat().st_mtime_ns for path in (tmp_path / "features").glob("*.safetensors")}
    assert (
        cli(*arguments(*shared, "--arch", "clover", "--without", "attention-decoder", "--copy-layer", out="b"))[0] == 0
    )
    assert stamps == {path: path.stat().st_mtime_ns for path in (tmp_path / "features").glob("*.safetensors")}
    assert report_of(tmp_path / "a")["steps"] == report_of(tmp_path / "b")["steps"] > 1
    assert "differ in their max_tokens" in cli(*arguments(*shared, "--max-tokens", 9, out="c"))[2]


def test_a_resumed_run_gives_the_same_heads(cli, arguments, tmp_path, monkeypatch):
    options = "--tokens", 600, "--epochs", 1.5, "--arch", "clover"
    assert cli(*arguments(*options, out="whole"))[0] == 0
    step, steps = fit.Trainer._step, []

    def interrupted(self, group):
        steps.append(self.steps)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return step(self, group)

    monkeypatch.setattr(fit, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(fit.Trainer, "_step", interrupted)
    assert cli(*arguments(*options))[0] == 130
    assert "an unfinished run with epochs 1.5, not 2.0" in cli(*arguments(*options, "--epochs", 2))[2]
    assert cli(*arguments(*options))[0] == 0
    assert steps[:7] == [0, 1, 2, 3, 4, 4, 5]
    assert (tmp_path / "heads/heads.safetensors").read_bytes() == (tmp_path / "whole/heads.safetensors").read_bytes()


def test_a_run_that_is_killed_keeps_its_features(cli, arguments, tmp_path):
    options = "--tokens", 25_000, "--epochs", 0.05, "--arch", "medusa", "--features", tmp_path / "features"
    with subprocess.Popen(command(*arguments(*options)), stderr=subprocess.DEVNULL) as process:
        while not (shards := list((tmp_path / "features").glob("training-*.safetensors"))):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    stamp = shards[0].stat().st_mtime_ns
    assert cli(*arguments(*options))[0] == 0
    assert shards[0].stat().st_mtime_ns == stamp
    assert 25_000 <= report_of(tmp_path / "heads")["tokens"] < 27_000


def test_minutes_cover_the_features_and_the_whole_schedule(cli, arguments, tmp_path, monkeypatch):
    """On a clock that only the work moves: a pass of the model takes 1 s, and a step of training 2 s."""
    from forerun.core.engine import Engine

    now, shares = [0.0], []
    for module in "cli.train", "train.collect", "train.fit", "train.journal":
        monkeypatch.setattr(f"forerun.{module}.monotonic", lambda: now[0])

    def taking(seconds, function):
        return lambda *given: (now.__setitem__(0, now[0] + seconds), function(*given))[1]

    share_of = fit.learning_rate_share
    monkeypatch.setattr(Engine, "step", taking(1, Engine.step))
    monkeypatch.setattr(fit, "learning_rate_share", taking(2, lambda done: shares.append(share_of(done)) or shares[-1]))
    assert cli(*arguments("--minutes", 3, "--arch", "medusa"))[0] == 0
    assert 170 < now[0] <= 180
    assert 30 < len(shares) < 40
    assert max(shares) > 0.95
    assert shares[-1] < 0.04


def test_two_processes_train_together(arguments, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    line = command(*arguments("--tokens", 3000, "--epochs", 1, "--arch", "clover"))
    processes = [
        subprocess.Popen(line, env=os.environ | cluster | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    tables = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert (tables[0].split()[0], tables[1]) == (b"head", b"")
    report = report_of(tmp_path / "heads")
    assert report["steps"] == pytest.approx(report["tokens"] / 400, rel=0.2)


@pytest.mark.parametrize("family", ["phi3", "gemma3_text"])
@pytest.mark.parametrize("kind", ["safetensors", "GGUF"])
def test_other_families_and_files_train(cli, arguments, tmp_path, family, kind):
    model, path = tiny_model(family, **WIDE | {"head_dim": 64}), tmp_path / "model"
    write_gguf(path, model, mixed) if kind == "GGUF" else saved(model, path)
    status, _, errors = cli(*arguments("--model", path, "--tokens", 200, "--epochs", 1, "--copy-layer"))
    assert status == 0, errors
    drafted = LLM(path, heads=tmp_path / "heads", tree_nodes=4).generate("a bag", 20)
    assert drafted.token_ids == LLM(path, drafter="none").generate("a bag", 20).token_ids


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe_text"])
def test_a_model_of_other_layers_trains_but_lends_none(cli, arguments, tmp_path, family):
    path = saved(tiny_model(family), tmp_path / "model")
    options = arguments("--model", path, "--tokens", 200, "--epochs", 1)
    assert "needs a model of plain layers" in cli(*options, "--copy-layer")[2]
    status, _, errors = cli(*options)
    assert status == 0, errors
    llm, prompt = LLM(path, heads=tmp_path / "heads", tree_nodes=4), "a bag " * 9
    expected = LLM(path, drafter="none").generate(prompt, 20).token_ids
    first, again = (llm.generate(prompt, 20) for _ in range(2))
    assert first.token_ids == again.token_ids == expected
    assert again.stats.cached_tokens


def test_two_runs_cannot_share_a_folder(cli, arguments, tmp_path):
    with storage.locked(tmp_path / "heads/unfinished-training/run"):
        assert "another run is training into" in cli(*arguments())[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", "0"], "--minutes must be a number above 0"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--vocabulary", "0"], "--vocabulary must be"),
        (["--depth", "9"], "the number of heads"),
        (["--without", "augmenting-block"], "only the architecture clover"),
        (["--arch", "medusa", "--copy-layer"], "these heads have none"),
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["--out", __file__], "is a file"),
        (["--tree-nodes", "4"], "unrecognized"),
    ],
)
def test_bad_options_are_refused_before_any_work(cli, arguments, home, options, message):
    status, _, errors = cli(*arguments(*options))
    assert (status, message in errors, home.exists()) == (2, True, False)
