import pytest
from support.models import write_model

from forerun.core.engine import Engine
from forerun.drafting.tables.file import TableFile
from forerun.drafting.tables.store import stored_tables


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"question {number}\n" for number in range(70)))
    return tmp_path / "prompts.txt"


def test_warm_resumes_after_an_interruption(cli, tiny, prompts, monkeypatch):
    arguments = "warm", "--model", tiny, "--prompts", prompts, "--max-tokens", 5
    step, steps = Engine.step, iter(range(12))
    with monkeypatch.context() as patch:

        def interrupted(engine):
            if next(steps, None) is None:
                raise KeyboardInterrupt
            return step(engine)

        patch.setattr(Engine, "step", interrupted)
        assert cli(*arguments)[0] == 130
    done = len(TableFile.read(stored_tables()[0]).warmed)
    assert 0 < done < 70
    status, _, errors = cli(*arguments)
    assert status == 0
    assert f"in {70 - done} answers; {done} prompts had been seen" in errors
    assert "in 0 answers" in cli(*arguments)[2]
    assert "in 70 answers" in cli(*arguments, "--raw")[2]


def test_warm_refuses_a_long_prompt_before_it_starts(cli, tiny, prompts):
    prompts.write_text("short\n" + "x" * 400)
    status, _, errors = cli("warm", "--model", tiny, "--prompts", prompts)
    assert status == 2
    assert "line 2" in errors
    assert not stored_tables()


def test_info_and_clear(cli, tiny, tmp_path, prompts):
    assert "No draft table" in cli("table", "info")[1]
    other = write_model(tmp_path / "other")
    for model in tiny, other:
        cli("warm", "--model", model, "--prompts", prompts, "--max-tokens", 3)
    assert cli("table", "info")[1].count("70 prompts warmed") == 2
    cli("table", "clear", "--model", other)
    [kept] = stored_tables()
    assert kept.name.startswith(tiny.name)
    kept.write_bytes(b"junk")
    assert "damaged" in cli("table", "info")[1]
    assert cli("table", "clear")[0] == 0
    assert not stored_tables()
