import gc
import signal
import subprocess
import sys

import numpy as np
import pytest
from support.models import REAL_MODEL, command, write_model
from support.tables import ask, stored_keys

from forerun import LLM
from forerun.checkpoint.files import ModelFiles
from forerun.drafting.tables.file import TableFile
from forerun.drafting.tables.starter import SMOLLM2_TABLE, SMOLLM2_TOKENIZER
from forerun.drafting.tables.store import stored_tables
from forerun.text.tokenizer import Tokenizer


def test_a_later_run_remembers(tiny):
    first, second = ask(tiny), ask(tiny)
    assert second.token_ids == first.token_ids
    assert second.stats.steps < first.stats.steps * 0.7


def test_the_file_is_private(tiny):
    ask(tiny)
    [path] = stored_tables()
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_no_learn_reads_the_table_and_stores_nothing(tiny, home):
    cold = ask(tiny, learn=False)
    assert not (home / "tables").exists()
    ask(tiny)
    before = stored_tables()[0].read_bytes()
    assert ask(tiny, learn=False).stats.steps < cold.stats.steps
    ask(tiny, "two", learn=False)
    assert stored_tables()[0].read_bytes() == before


def test_each_model_has_its_own_table_for_all_quants(tiny, tmp_path):
    ask(tiny)
    ask(tiny, quant="q4")
    assert len(stored_tables()) == 1
    ask(write_model(tmp_path / "other"))
    assert len(stored_tables()) == 2


def test_what_is_unsaved_is_saved_when_the_model_is_dropped(tiny):
    llm = LLM(tiny, tree_nodes=4, learn=True)
    stream = llm.stream("one", logit_bias={257: -100})
    assert len([next(stream) for _ in range(9)]) == 9
    assert not stored_tables()
    del llm, stream
    gc.collect()
    assert stored_keys()


def test_two_users_of_one_table_lose_nothing(tiny):
    with LLM(tiny, tree_nodes=4, learn=True) as slow:
        ask(tiny)
        early = stored_keys()
        seen = TableFile.read(stored_tables()[0]).tokens_seen
        slow.generate("two", max_tokens=9)
    assert stored_keys() > early
    assert TableFile.read(stored_tables()[0]).tokens_seen == seen


def test_processes_at_once(tiny):
    runs = [
        subprocess.Popen(
            command("run", "hi", "--model", tiny, "--max-tokens", 50, "--learn"),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for _ in range(3)
    ]
    results = [run.communicate() for run in runs]
    assert [run.returncode for run in runs] == [0, 0, 0]
    assert len({output for output, _ in results}) == 1
    assert not any(b"warning" in errors for _, errors in results)
    assert stored_keys()


def test_a_kill_in_mid_save_keeps_the_old_table(tiny, home, cli):
    expected, before = ask(tiny), stored_keys()
    script = f"""
import os, forerun.drafting.tables.file
def die(self, file):
    file.write(b"half"); file.flush(); os.kill(os.getpid(), 9)
forerun.drafting.tables.file.TableFile.write = die
forerun.LLM({str(tiny)!r}, tree_nodes=4, learn=True).generate("two")
"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == -signal.SIGKILL
    )
    assert list(home.glob("tables/*.partial"))
    assert stored_keys() == before
    assert ask(tiny, learn=False).token_ids == expected.token_ids
    cli("table", "clear")
    assert [path.suffix for path in home.glob("tables/*")] in ([], [".lock"])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def rewrite(**changes):
    def damage(path):
        with np.load(path) as archive:
            arrays = dict(archive) | changes
        np.savez_compressed(path, **arrays)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-40]),
        rewrite(weights=np.zeros(3, np.float32)),
        rewrite(weights=TableFile.read(SMOLLM2_TABLE).weights * np.nan),
        rewrite(slots=np.zeros((4, 5), np.uint8)),
        rewrite(slots=np.array([print], object)),
        rewrite(slots=np.zeros((2_100_000, 32), np.uint8)),
        rewrite(lessons=1e30),
    ],
)
def test_a_damaged_table_is_replaced_and_changes_no_token(tiny, damage):
    expected = ask(tiny)
    damage(stored_tables()[0])
    with pytest.warns(UserWarning, match="damaged"):
        assert ask(tiny).token_ids == expected.token_ids
    assert stored_keys()


def test_a_table_of_a_later_release_is_left_alone(tiny):
    ask(tiny)
    [path] = stored_tables()
    rewrite(version=99)(path)
    before = path.read_bytes()
    with pytest.warns(UserWarning, match="newer"):
        ask(tiny)
    assert path.read_bytes() == before


def test_a_table_that_cannot_be_read_is_not_overwritten(tiny, monkeypatch):
    ask(tiny)
    [path], read = stored_tables(), TableFile.read
    before = path.read_bytes()
    monkeypatch.setattr(TableFile, "read", lambda file: read(file.parent if file == path else file))
    with pytest.warns(UserWarning, match="not read|nothing is stored"):
        ask(tiny, "two")
    assert path.read_bytes() == before


def test_a_table_that_cannot_be_saved_is_only_a_warning(tiny, home):
    home.mkdir()
    (home / "tables").touch()
    with pytest.warns(UserWarning, match="nothing is stored"):
        assert len(ask(tiny).token_ids) == 60


def test_the_starter_is_small_and_fits_smollm2():
    assert SMOLLM2_TABLE.stat().st_size <= 4_000_000
    assert Tokenizer(ModelFiles(REAL_MODEL)).digest == SMOLLM2_TOKENIZER
    with LLM(REAL_MODEL, tree_nodes=8, learn=False) as llm:
        output = llm.generate([{"role": "user", "content": "What should I see in Lisbon?"}], max_tokens=64)
    assert output.stats.tokens_per_step > 1.3
