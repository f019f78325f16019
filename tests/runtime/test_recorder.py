"""`--record`."""

import stat
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
from support.disks import full_disk
from support.heads import random_heads, save_heads
from support.models import chain, load
from support.servers import until

from forerun import LLM, InputError
from forerun.core.protocols import Pass, StateNeeds
from forerun.heads.design import Design
from forerun.heads.records import Nodes, at_unit_rms, read_record
from forerun.models.checkpoint import Checkpoint

ENDLESS = {"ignore_eos": True}


def files(home):
    return sorted(home.glob("records/*/*.safetensors"))


def recorded(home):
    return Nodes.joined([Nodes(**read_record(path, *(one.name for one in fields(Nodes)))[1]) for path in files(home)])


@pytest.mark.parametrize("drafter", ["none", "auto", "clover"])
def test_each_node_has_what_the_model_computes_after_its_path(tiny, home, tmp_path, drafter):
    prompts, heads = [[7] * 150, [8, 9]], None
    if drafter == "clover":
        heads = save_heads(tmp_path / "heads", Checkpoint(tiny), random_heads(Checkpoint(tiny), Design("clover"))).name
    with LLM(tiny, drafter=drafter, heads=heads, tree_nodes=None if drafter == "none" else 4, record=True) as llm:
        outputs = llm.generate_batch(prompts, 12, **ENDLESS)
    nodes, backend = recorded(home), load(tiny).backend
    assert (nodes.accepted.sum(), nodes.accepted.all()) == (24, drafter == "none")
    texts = {}
    for row, (token, parent) in enumerate(zip(nodes.tokens.tolist(), nodes.parents, strict=True)):
        texts[row] = prompts[token == 9] if parent < 0 else [*texts[parent], token]
        logits, states = backend.forward(Pass([chain(backend.open(), texts[row])], StateNeeds((1,))))
        assert nodes.top_tokens[row, 0] == logits[-1].argmax()
        np.testing.assert_array_equal(nodes.states[row], at_unit_rms(states.of((1,))[-1:], 72)[0])
    accepted = [texts[row] for row in np.flatnonzero(nodes.accepted)]
    assert all(prompt + output.token_ids[:-1] in accepted for prompt, output in zip(prompts, outputs, strict=True))


def test_it_is_off_by_default_private_bounded_and_wiped_by_one_command(tiny, home, cli):
    cli("run", tiny, "hi", "--max-tokens", 20)
    assert not (home / "records").exists()
    for number in range(12):
        cli("run", tiny, f"hi {number}", "--max-tokens", 60, "--record", "--record-gb", 1e-4, "--drafter", "none")
        assert 0 < sum(path.stat().st_size for path in files(home)) <= 100_000
    assert sum(path.stat().st_size for path in files(home)) > 60_000
    assert [stat.S_IMODE(path.stat().st_mode) for path in (files(home)[0], files(home)[0].parent)] == [0o600, 0o700]
    assert f"{recorded(home).accepted.sum()} tokens of {tiny.name}" in cli("records", "info")[1]
    cli("records", "clear", "-m", tiny)
    assert not list((home / "records").iterdir())
    with pytest.raises(InputError, match="no-learn"):
        LLM(tiny, record=True, learn=False)


def test_a_kill_loses_only_what_was_pending(tiny, home):
    script = f"""
import forerun, forerun.runtime.recorder as recorder
recorder.WRITE_SECONDS = 0.01
llm = forerun.LLM({str(tiny)!r}, record=True)
while True:
    llm.generate("one", 100)
"""
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        until(lambda: len(files(home)) > 5)
        process.kill()
    assert np.isfinite(recorded(home).states).all()


def test_a_full_disk_costs_a_warning_and_no_answer(tiny, home):
    llm = LLM(tiny, drafter="none", record=True)
    assert len(llm.generate("one", 100, **ENDLESS).token_ids) == 100
    with full_disk(5000), pytest.warns(UserWarning, match="not recorded"):
        llm.close()
    assert not list(home.glob("records/*/*"))
