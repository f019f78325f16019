"""The files beside this one were stored by a release, for the tiny model. They are never written again."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from support.fakes import new_request
from support.heads import follow, network_of
from support.models import load
from support.tables import ask, keys_in

from forerun import LLM
from forerun.batch.lines import Source
from forerun.batch.plan import Plan, what_answers
from forerun.batch.results import Results
from forerun.config import ServerConfig
from forerun.drafting.network import Query
from forerun.drafting.tables.store import stored_tables
from forerun.heads.files import TrainedHeads
from forerun.models.checkpoint import Checkpoint

HERE = Path(__file__).parent


def test_a_table_of_format_1_still_knows_its_answer_and_stays_whole(tiny):
    cold = ask(tiny).stats.steps
    [path] = stored_tables()
    shutil.copy(HERE / "table-1.npz", path)
    assert ask(tiny).stats.steps < 0.7 * cold
    ask(tiny, "two")
    assert keys_in(path) > keys_in(HERE / "table-1.npz")


def test_heads_of_format_1_still_guess_well(tiny):
    chat = [{"role": "user", "content": "one"}]
    assert ask(tiny, chat, drafter="clover2", heads=HERE / "heads-1").stats.steps < 42


def test_heads_of_format_2_still_guess_well(tiny):
    assert ask(tiny, drafter="sprig", heads=HERE / "heads-2").stats.steps < 55  # 59 with no guess right


def test_heads_of_format_3_still_guess_well(tiny):
    assert ask(tiny, drafter="sprig", heads=HERE / "heads-3").stats.steps < 55


@pytest.mark.parametrize(
    "settings", [{"quant": "none"}, {"backend": "torch", "device": "cpu"}], ids=["native", "torch"]
)
@pytest.mark.parametrize(
    ("name", "firsts"),
    [
        ("heads-1", [(20, 0.0556), (159, 0.0562), (20, 0.0555)]),
        ("heads-2", [(159, 0.0207), (159, 0.0269), (159, 0.0204)]),
    ],
)
def test_heads_rank_as_they_did_in_the_release(tiny, name, firsts, settings):
    backend, heads = load(tiny, **settings).backend, TrainedHeads(HERE / name)
    network, text = network_of(backend, heads), heads.tensors.integers("vocabulary")[:12].tolist()
    follow(backend, network, request := new_request(text), backend.open())
    for level, (token, (first, probability)) in enumerate(zip([text[-1], *text[3:5]], firsts, strict=True)):
        top = network.rank([Query(request, [level - 1], [token])])
        assert (top.tokens[0, 0], top.probabilities[0, 0]) == (first, pytest.approx(probability, abs=1e-4))


def test_installed_heads_of_format_2_need_only_their_weights(tiny, home):
    shutil.copytree(HERE / "heads-2-installed", home / "heads" / Checkpoint(tiny).fingerprint)
    assert ask(tiny, drafter="sprig").stats.steps < 55


def test_heads_still_learn_from_a_record_of_format_1(tiny, home, cli, tmp_path):
    shutil.copytree(HERE / "records-1", home / "records")
    assert "192 tokens" in cli("records", "info")[1]

    def steps_after(epochs):
        out, options = tmp_path / str(epochs), ("--width", 64, "--learning-rate", 0.01, "--threads", 1)
        assert cli("train", "-m", tiny, "--recorded", *options, "--epochs", epochs, "--out", out)[0] == 0
        with LLM(tiny, drafter="sprig", heads=out, tree_nodes=4) as llm:
            return sum(llm.generate(f"p{number}", 8).stats.steps for number in range(24))  # the recorded prompts

    assert steps_after(40) < 0.8 * steps_after(1)


def test_a_prefix_of_format_1_is_still_read(tiny, home):
    """A folder is named by its model's place, so the files are moved into the one that this model gets."""

    def answer():
        with LLM(tiny, disk_cache_gb=1) as llm:
            return llm.generate(list(range(100)), 8)

    expected = answer()
    [folder] = (home / "prefixes").glob("*/")
    shutil.rmtree(folder)
    shutil.copytree(HERE / "prefixes-1", folder)
    found = answer()
    assert (found.stats.cached_tokens, found.token_ids) == (99, expected.token_ids)


def test_a_batch_of_format_1_still_resumes(tmp_path):
    out = shutil.copy(HERE / "batch-1" / "results.jsonl", tmp_path)
    with Source(HERE / "batch-1" / "requests.jsonl").opened() as lines:
        plan = Plan(lines, what_answers(ServerConfig(model="owner/name")))
        with closing(Results(Path(out), plan)) as results:
            assert [task.line.custom_id for task in plan.tasks(results.done)] == ["later"]
    assert Path(out).read_bytes() == (HERE / "batch-1" / "results.jsonl").read_bytes()
