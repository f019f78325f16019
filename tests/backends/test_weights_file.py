"""Converted weights that another program changes while they are mapped."""

import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.fakes import new_request
from support.heads import follow, network_of, random_heads, save_heads
from support.models import load, logits_of, write_model

from forerun import ModelError
from forerun.drafting.network import Query
from forerun.heads.design import Design

TOKENS = list(range(100))


def truncate(path):
    os.truncate(path, 0)


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def copy_noise_over(path):
    path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))


def patch(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\x55" * 4096)


def patch_and_keep_the_time(path):
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # a coarse clock may need a tick
        patch(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_another_over(path):
    (other := path.with_name("other")).write_bytes(b"other")
    other.replace(path)


DAMAGES = [truncate, cut_in_half, copy_noise_over, patch, patch_and_keep_the_time]


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_in_place_is_named_and_the_next_start_repairs_it(tiny, damage):
    backend = load(tiny, "q8", threads=2).backend
    expected = logits_of(backend, TOKENS)
    damage(backend.weights.path)
    for _ in range(2):
        with pytest.raises(ModelError, match=backend.weights.path.name):
            logits_of(backend, TOKENS)
    np.testing.assert_array_equal(logits_of(load(tiny, "q8").backend, TOKENS), expected)


@pytest.mark.parametrize(
    "change",
    [
        os.unlink,
        rename_another_over,
        lambda path: path.rename(path.with_name("moved")),
        lambda path: path.chmod(0o400),
        lambda path: os.link(path, path.with_name("backup")),
    ],
)
def test_what_leaves_the_bytes_alone_has_no_effect(tiny, change):
    backend = load(tiny, "q8").backend
    expected = logits_of(backend, TOKENS)
    change(backend.weights.path)
    np.testing.assert_array_equal(logits_of(backend, TOKENS), expected)


def test_damage_to_one_model_leaves_another_alone(tiny):
    first, second, third = (load(tiny, quant).backend for quant in ("q8", "q4", "none"))
    expected = logits_of(first, TOKENS), logits_of(third, TOKENS)
    truncate(second.weights.path)
    with pytest.raises(ModelError):
        logits_of(second, TOKENS)
    np.testing.assert_array_equal((logits_of(first, TOKENS), logits_of(third, TOKENS)), expected)


@pytest.mark.parametrize("damage", [truncate, copy_noise_over, patch])
def test_damage_during_a_pass_never_gives_other_logits(tmp_path, damage):
    folder = write_model(tmp_path / "model", hidden_size=192, intermediate_size=1024)
    for round_ in range(8):
        backend = load(folder, "q8", threads=2).backend
        expected = logits_of(backend, TOKENS)
        writer = threading.Timer(0.002 * round_, damage, [backend.weights.path])
        writer.start()
        with pytest.raises(ModelError, match=backend.weights.path.name):  # noqa: PT012 (at whichever pass)
            while True:
                finished = not writer.is_alive()
                np.testing.assert_array_equal(logits_of(backend, TOKENS), expected)
                assert not finished
        writer.join()


@pytest.mark.parametrize("damage", [truncate, copy_noise_over])
def test_heads_notice_too_as_they_read_the_models_head(tiny, tmp_path, damage):
    model = load(tiny, "q8")
    trained = save_heads(tmp_path / "heads", model.checkpoint, random_heads(model.checkpoint, Design("clover")))
    network, request = network_of(model.backend, trained), new_request([1, 2, 3])
    follow(model.backend, network, request, model.backend.open())
    network.rank([Query(request, [-1], [3])])
    damage(model.backend.weights.path)
    for use in lambda: network.rank([Query(request, [0], [4])]), lambda: network_of(model.backend, trained):
        with pytest.raises(ModelError, match=model.backend.weights.path.name):
            use()


def test_a_copy_with_another_time_is_used_as_it_is(tiny, home, tmp_path, monkeypatch, capsys):
    load(tiny, "q8")
    monkeypatch.setenv("FORERUN_HOME", str(shutil.copytree(home, tmp_path / "copy", copy_function=shutil.copyfile)))
    load(tiny, "q8", progress=True)
    assert "Converting" not in capsys.readouterr().err


SCRIPT = """
import faulthandler, mmap, os, resource, signal, sys
from support.models import load, logits_of
from forerun import ModelError

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
backend = load(sys.argv[1], "q8").backend
with backend.weights.path.open("rb") as file:
    foreign = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
{before}
os.truncate(backend.weights.path, 0)
try:
    logits_of(backend, [1])
except ModelError:
    print("refused", flush=True)
{after}
"""


@pytest.mark.parametrize("before", ["", "faulthandler.enable()"], ids=["alone", "under a later handler"])
@pytest.mark.parametrize("after", ["foreign[0]", "signal.raise_signal(signal.SIGBUS)"])
def test_any_other_bus_error_still_ends_the_process(tiny, pytestconfig, before, after):
    program = f"import sys; sys.path.append({str(pytestconfig.rootpath / 'tests')!r})"
    program += SCRIPT.format(before=before, after=after)
    done = subprocess.run([sys.executable, "-c", program, tiny], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.returncode) == ("refused\n", -signal.SIGBUS)
    assert done.stderr.count("Fatal Python error") == bool(before)


def test_a_model_that_lives_until_the_exit_ends_quietly(tiny):
    program = "import sys, forerun; llm = forerun.LLM(sys.argv[1]); llm.generate('a', max_tokens=2)"
    done = subprocess.run([sys.executable, "-c", program, tiny], capture_output=True, text=True, timeout=120)
    assert (done.returncode, "leaked" in done.stderr) == (0, False)
