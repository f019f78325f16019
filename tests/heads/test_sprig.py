"""Sprig heads in the native core, and how a model finds them."""

import numpy as np
import pytest
import torch
from support.fakes import new_request
from support.heads import SPRIG, random_student, save_student, sprig_for
from support.models import chain, edit_json, load, write_model
from support.servers import until

from forerun import LLM, InputError
from forerun._native import Format
from forerun.drafters.sprig import SprigDrafter
from forerun.heads import installed
from forerun.heads.files import TrainedHeads
from forerun.heads.records import at_unit_rms
from forerun.models.checkpoint import Checkpoint

PROMPTS = ["one", "two " * 40]


@pytest.fixture
def fingerprint(tiny):
    return Checkpoint(tiny).fingerprint


def uses_heads(llm):
    return llm._runner.engine.drafter.reads_states


@pytest.mark.parametrize(
    "settings", [{"quant": "none"}, {"backend": "torch", "device": "cpu"}], ids=["native", "torch"]
)
def test_each_level_ranks_as_training_does_among_its_own_and_the_recent_tokens(tiny, tmp_path, settings, monkeypatch):
    for name, value in {"_RECENT_TOKENS": 32, "_FORMAT": Format.f32, "_OUTPUT_FORMAT": Format.f32}.items():
        monkeypatch.setattr(f"forerun.backends.native.sprig.{name}", value)
    backend, student = load(tiny, **settings).backend, random_student(Checkpoint(tiny), SPRIG, size=20).eval()
    ranker = backend.load_sprig(save_student(tmp_path / "heads", Checkpoint(tiny), student)).ranker()
    backend.forward([chain(backend.open(), [3, 1, 4])._replace(taps=(1,))])
    states, own = backend.states(), student.vocabulary.tolist()
    others = [token for token in range(261) if token not in own]
    carried, wanted = ranker.start(states), student.network.start(torch.tensor(at_unit_rms(states, 72)).float())
    for told, recent in ([], []), (own + others[:20] * 2, others[:20]), (others[10:50], others[18:50]):
        ranker.include(told)
        top = ranker.step(carried, [5, 9, 260])
        wanted, guess = student.network.step(wanted, student.lm_head[[5, 9, 260]])
        logits = (student.network.as_state(guess) @ student.lm_head.T).detach().numpy()
        assert set(top.tokens.ravel()) <= {*own, *recent}
        for row, tokens, probabilities in zip(logits, *top, strict=True):
            shares = row - np.log(np.exp(row[own + recent]).sum())
            expected = np.exp([shares[tokens], np.sort(shares[own + recent])[::-1][:8]])
            np.testing.assert_allclose([probabilities] * 2, expected, atol=2e-3)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "seed": 1}], ids=["greedy", "seeded"])
def test_they_change_no_token(tiny, tmp_path, options):
    heads = sprig_for(tiny, tmp_path / "heads")
    expected = [output.token_ids for output in LLM(tiny, drafter="none").generate_batch(PROMPTS, 40, **options)]
    for drafter, nodes in ("auto", None), ("auto", 30), ("sprig", None), ("sprig", 8):
        llm = LLM(tiny, drafter=drafter, tree_nodes=nodes, heads=heads)
        for _ in range(2):  # the second time from the cache
            outputs = llm.generate_batch(PROMPTS, 40, **options)
            assert [output.token_ids for output in outputs] == expected
    assert outputs[0].stats.drafted_tokens > 100


def test_a_prompt_is_not_finished_for_them(tiny, tmp_path, monkeypatch):
    llm, rows = LLM(tiny, heads=sprig_for(tiny, tmp_path / "heads")), []
    states = llm._model.backend.states
    monkeypatch.setattr(llm._model.backend, "states", lambda: rows.append(len(states())) or states())
    llm.generate("x" * 200, 1)
    assert sum(rows) == 1


def test_installed_heads_are_found_and_can_be_turned_off(tiny, tmp_path, fingerprint, cli):
    with pytest.raises(InputError, match="has none"):
        LLM(tiny, drafter="sprig")
    sprig_for(tiny, installed.installed_folder(fingerprint, None))
    other = write_model(tmp_path / "other", hidden_size=96)
    assert [uses_heads(llm) for llm in (LLM(tiny), LLM(tiny, "q4"), LLM(tiny, heads=False), LLM(other))] == [
        True,
        True,
        False,
        False,
    ]
    assert "sprig heads for" in cli("heads", "info", "-m", tiny)[1]
    assert "needs heads" in cli("run", tiny, "hi", "--drafter", "sprig", "--no-heads")[2]
    (tmp_path / "prompts.txt").write_text("one")
    bench = "bench", "-m", tiny, "--prompts", tmp_path / "prompts.txt", "--max-tokens", 4
    assert ["auto+sprig" in cli(*bench, *more)[1] for more in ([], ["--no-heads"])] == [True, False]
    cli("heads", "clear")
    assert not uses_heads(LLM(tiny))


def test_heads_that_learned_from_records_draft_for_their_owner_alone(tiny, fingerprint):
    def owners():
        found = [installed.find_heads(fingerprint, tenant) for tenant in (None, "ann", "bob")]
        return [heads and heads.name.partition(".key-")[2] for heads in found]

    shared = sprig_for(tiny, installed.installed_folder(fingerprint, None))
    sprig_for(tiny, installed.installed_folder(fingerprint, "ann"))
    assert owners() == ["", "ann", ""]
    edit_json(shared / "heads.json", private=True)
    assert owners() == ["", "ann", None]


def test_heads_come_change_and_go_in_the_middle_of_an_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.runtime.tenants.FOLLOW_SECONDS", 0)
    model = write_model(tmp_path / "long", max_position_embeddings=10**5)
    llm, folder = LLM(model, tree_nodes=4), installed.installed_folder(Checkpoint(model).fingerprint, None)
    drafter, options = (
        llm._runner.engine.drafter._tenants[None].result().drafter,
        {"temperature": 0.2, "seed": 1, "ignore_eos": True},
    )
    stream, ranker = llm.stream("one", None, **options), None
    text = next(stream)
    for number in range(2):
        installed.install(sprig_for(model, tmp_path / str(number)), Checkpoint(model).fingerprint, None)
        ranker = until(
            lambda last=ranker: drafter._sprig_network._ranker is not last and drafter._sprig_network._ranker
        )
        until(lambda: any(reading.carried for reading in list(drafter._sprig_network.readings.values())))
    [request] = llm._runner._live
    (folder / "heads.safetensors").unlink()
    until(lambda: not drafter.reads_states)
    answer = request.answer
    stream.close()
    assert text
    assert LLM(model, drafter="none").generate("one", len(answer), **options).token_ids == answer


def test_damaged_installed_heads_cost_one_warning(tiny, fingerprint):
    expected = LLM(tiny).generate("one").text
    (sprig_for(tiny, installed.installed_folder(fingerprint, None)) / "heads.safetensors").write_bytes(b"x" * 99)
    with pytest.warns(UserWarning, match="installed heads are not used") as caught:
        assert LLM(tiny).generate("one").text == expected
    assert len(caught) == 1


def test_heads_that_cannot_pay_rest_and_leave_the_states_unread(tiny, tmp_path):
    sprig = load(tiny).backend.load_sprig(TrainedHeads(sprig_for(tiny, tmp_path / "heads")))
    drafter, request, reading = SprigDrafter(261, (1,), sprig), new_request([1, 2, 3]), []
    drafter.observe_states(request, np.ones((1, 144), np.float32))
    for _ in range(640):
        drafter.refine([request], 4, 0.1, 1e-9)  # a token is worth no time at all
        reading.append(drafter.reads_states)
    assert 10 <= sum(reading) < 40
