"""Training loses no heads, leaks none, and installs none that do not pay."""

import json
import re
import shutil
from itertools import count
from pathlib import Path

import pytest
from support.training import PROMPTS, steps_as_seconds, write_learnable_model

from forerun import LLM
from forerun.heads.installed import find_heads
from forerun.models.checkpoint import Checkpoint
from forerun.server.auth import tenant_of

WELL = "--learning-rate", 0.01, "--epochs", 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_learnable_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(cli, model):
    with steps_as_seconds():
        yield lambda *more: cli("train", "-m", model, "--threads", 1, "--device", "cpu", "--batch-tokens", 128, *more)


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return "--prompts", path, "--raw", "--tokens", 1500, "--max-tokens", 30


def record(model):
    with LLM(model, record=True, learn=True, tree_nodes=2, threads=1) as llm:
        llm.generate_batch(PROMPTS, 30)


def in_use(model, key=None):
    heads = find_heads(Checkpoint(model).identity, key and tenant_of(key))
    return heads and (heads.design.width, heads.private)


def test_private_heads_do_not_replace_those_that_keys_share(train, model, prompts):
    assert "They are installed" in train(*prompts, "--width", 32, "--learning-rate", 0.01, "--epochs", 2)[2]
    record(model)
    assert "They are installed" in train("--recorded", "--fresh", "--width", 64, *WELL)[2]
    assert (in_use(model, "ann"), in_use(model)) == ((32, False), (64, True))
    assert "They are installed" in train(*prompts, "--fresh", "--width", 48, *WELL)[2]
    assert (in_use(model, "ann"), in_use(model)) == ((48, False), (64, True))


def test_private_heads_in_the_shared_folder_outlast_new_shared_ones(train, model, prompts, home, tmp_path):
    record(model)
    assert train("--recorded", "--width", 32, "--epochs", 0.1, "--out", tmp_path / "private")[0] == 0
    shutil.copytree(tmp_path / "private", home / "heads" / Checkpoint(model).fingerprint)
    assert (in_use(model, "ann"), in_use(model)) == (None, (32, True))
    assert "They are installed" in train(*prompts, "--fresh", "--width", 48, *WELL)[2]
    assert (in_use(model, "ann"), in_use(model)) == ((48, False), (32, True))


@pytest.mark.parametrize("name", ["training.json", "curves.png", "heads.safetensors"])
def test_out_overwrites_nothing_of_the_user_s(train, model, tmp_path, name):
    record(model)
    (out := tmp_path / "out").mkdir()
    (out / name).write_text('{"mine": 1}')
    status, _, errors = train("--recorded", "--width", 32, "--epochs", 0.1, "--out", out)
    assert (status, f"{name} exists" in errors, "Training" in errors) == (2, True, False)
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: '{"mine": 1}'}


def test_heads_that_learned_from_records_are_their_owner_s_alone(train, model, tmp_path):
    record(model)
    (theirs := tmp_path / "out" / "unfinished-training" / "notes.txt").parent.mkdir(parents=True)
    theirs.write_text("mine")
    assert train("--recorded", "--width", 32, "--epochs", 0.1, "--out", tmp_path / "out")[0] == 0
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("out/*.*")] == [0o600] * 4
    assert list(theirs.parent.iterdir()) == [theirs]


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_while_heads_are_installed_leaves_the_old_or_the_new(train, model, prompts, home, monkeypatch, renames):
    installed, made, replace = home / "heads" / Checkpoint(model).fingerprint, count(), Path.replace
    assert train(*prompts, "--width", 32, "--epochs", 0.1, "--arch", "sprig", "--out", installed)[0] == 0

    def until_killed(source, target):
        if Path(target).parent == installed and next(made) == renames:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", until_killed)
    assert train(*prompts, "--fresh", "--width", 64, "--learning-rate", 0.01, "--epochs", 2)[0] == 130
    assert in_use(model) in [(32, False), (64, False)]
    assert LLM(model, drafter="sprig", tree_nodes=2).generate("fed", 9).stats.drafted_tokens >= 4


def test_heads_that_do_not_make_auto_faster_are_kept_but_not_installed(train, model, cli, home):
    record(model)
    status, _, errors = train("--recorded", "--width", 16, "--epochs", 0.5, "--learning-rate", 0.0001)
    assert (status, in_use(model)) == (0, None)
    with_them, without = map(float, re.findall(r"([\d.]+) a step\)", errors))
    assert 1 < with_them <= without
    [kept] = re.findall(r"--heads (\S+)", errors)
    assert LLM(model, heads=kept).generate("fed", 9).text == LLM(model).generate("fed", 9).text
    assert (cli("heads", "clear")[0], list((home / "heads").iterdir())) == (0, [])


def test_a_run_that_is_short_of_time_still_measures_its_heads(train, prompts, tmp_path):
    status, _, errors = train(*prompts[:3], "--minutes", 0.0001, "--arch", "sprig", "--out", tmp_path / "out")
    positions = json.loads((tmp_path / "out" / "training.json").read_text())["held_out"]["positions"]
    assert (status, positions >= 100, f"Measured on {positions} held-out" in errors) == (0, True, True)


def test_answers_too_short_to_measure_are_refused_before_the_training(train, prompts):
    status, _, errors = train(*prompts, "--max-tokens", 1)
    assert (status, "cannot be measured" in errors, "training features" in errors) == (2, True, False)


def test_out_gives_the_design_that_is_installed(train, prompts, tmp_path):
    assert train(*prompts, "--epochs", 0.1, "--out", tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out" / "heads.json").read_text())["architecture"] == "sprig"
