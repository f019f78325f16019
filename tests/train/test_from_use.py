"""Heads that are installed, learn from records, and go on from others."""

import json
import shutil
import time

import pytest
from support.heads import SPRIG, sprig_for
from support.servers import serving, until
from support.training import PROMPTS, steps_as_seconds, write_learnable_model

from forerun import LLM, storage
from forerun.heads.installed import find_heads
from forerun.models.checkpoint import Checkpoint
from forerun.server.auth import tenant_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_learnable_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(cli, model):
    with steps_as_seconds():
        yield lambda *more: cli("train", "-m", model, "--threads", 1, "--device", "cpu", "--batch-tokens", 128, *more)


def tokens_per_step(model, drafter="sprig"):
    outputs = LLM(model, drafter=drafter, tree_nodes=4, threads=1).generate_batch(["a bag", "fed", "cob"], 30)
    return sum(output.stats.decoded_tokens for output in outputs) / sum(output.stats.steps for output in outputs)


def test_heads_are_installed_only_while_they_get_better(train, model, tmp_path, home):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    data = (
        "--prompts",
        tmp_path / "prompts.txt",
        "--raw",
        "--tokens",
        2000,
        "--max-tokens",
        30,
        "--features",
        tmp_path / "f",
    )
    assert "They are installed" in train(*data, "--width", 64, "--epochs", 1)[2]
    [weights], first = home.glob("heads/*/heads.safetensors"), tokens_per_step(model)
    assert "They are installed" in train(*data, "--epochs", 24, "--learning-rate", 0.02)[2]
    # A slip of one position between training and decoding would leave them near one token a step.
    assert first < tokens_per_step(model) > 3
    better, report = weights.read_bytes(), json.loads(weights.with_name("training.json").read_text())
    assert report["curve"][0]["top_1"][0] > 0.1  # it began where the first had ended
    status, _, errors = train(*data, "--fresh", "--epochs", 0.1)
    assert (status, "are not installed" in errors, weights.read_bytes()) == (0, True, better)
    assert not list(home.glob("heads/*/unfinished-training"))
    assert "have the width 64, not 32" in train(*data, "--width", 32)[2]
    assert (
        train(*data, "--arch", "medusa", "--epochs", 0.1, "--out", tmp_path / "medusa")[0] == 0
    )  # on the same features
    assert train(*data, "--from", tmp_path / "medusa", "--epochs", 0.1, "--out", tmp_path / "more")[0] == 0
    assert json.loads((tmp_path / "more" / "heads.json").read_text())["architecture"] == "medusa"


@pytest.mark.parametrize("architecture", ["medusa", "clover", "clover2"])
def test_every_design_learns_from_records_and_is_installed(train, model, architecture):
    with LLM(model, record=True, tree_nodes=3, threads=1) as llm:
        llm.generate_batch(PROMPTS, 30, temperature=0.7, seed=0)
    status, _, errors = train("--recorded", "--arch", architecture, "--epochs", 4, "--learning-rate", 0.005)
    assert (status, "They are installed" in errors) == (0, True), errors
    assert tokens_per_step(model, architecture) > 1.8  # untrained heads give about 1


def test_shipped_heads_are_gone_on_from_unless_another_design_is_asked_for(train, model, tmp_path, monkeypatch):
    for module in "heads.installed", "train.run":
        monkeypatch.setattr(f"forerun.{module}.SHIPPED", tmp_path / "shipped")
    sprig_for(model, tmp_path / "shipped" / f"2x72-{Checkpoint(model).fingerprint}")
    with LLM(model, record=True, tree_nodes=3, threads=1) as llm:
        llm.generate_batch(PROMPTS, 20)
    for asked, width in ([], SPRIG.width), (["--width", 24], 24):
        shutil.rmtree(storage.home() / "heads", ignore_errors=True)
        assert train("--recorded", "--epochs", 0.1, *asked)[0] == 0
        assert [json.loads(path.read_text())["width"] for path in storage.home().rglob("heads.json")] == [width]


def test_a_server_records_each_key_apart_and_takes_up_what_was_learned(train, model, home, tmp_path):
    options = "--model", model, "--record", "--tree-nodes", 4, "--threads", 1, "--api-key", "ann", "--api-key", "bob"

    def answer(server, prompt, **more):
        reply = server.complete(prompt, max_tokens=30, extra_body={"token_sources": True}, **more)
        return reply.choices[0].text, set(reply.choices[0].token_sources)

    with serving(home, *options, key="ann") as server:
        server.complete(PROMPTS, max_tokens=30)
    assert "nothing has been recorded" in train("--recorded", "--api-key", "bob")[2]
    with serving(home, *options, key="ann") as server:
        expected = server.complete(list("qrstuvwxyz"), max_tokens=30, extra_body={"draft": False}).choices
        errors = train("--recorded", "--api-key", "ann", "--width", 64, "--learning-rate", 0.01, "--epochs", 4)[2]
        assert "They are installed" in errors
        waiting = iter(zip("qrstuvwxyz", expected, strict=True))

        def drafts_with_heads():
            prompt, plain = next(waiting)
            text, sources = answer(server, prompt)
            assert text == plain.text
            return "heads" in sources or time.sleep(1)

        until(drafts_with_heads)
    identity = Checkpoint(model).identity
    assert [bool(find_heads(identity, tenant_of(key))) for key in ("ann", "bob")] == [True, False]
    assert find_heads(identity, tenant_of("ann")).private


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either --prompts FILE or --recorded"),
        (["--recorded", "--tokens", 5], "go with --prompts"),
        (["--recorded", "--from", "x", "--fresh"], "neither --fresh"),
        (["--recorded", "--width", 4], "width"),
        (["--recorded"], "nothing has been recorded"),
    ],
)
def test_bad_arguments(train, arguments, cause):
    status, _, errors = train(*arguments)
    assert (status, cause in errors) == (2, True)
