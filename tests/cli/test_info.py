import re

from support.models import load, write_model

from forerun import _native
from forerun.backends.native.weights import stored_weights


def test_info_describes_the_machine_and_its_files(cli, tiny, monkeypatch):
    assert cli("info")[1].endswith(": nothing\n")
    cli("run", "hi", "--model", tiny, "--max-tokens", 4, "--learn")
    monkeypatch.setenv("FORERUN_ISA", "scalar")
    status, output, _ = cli("info")
    assert status == 0
    assert f"Kernels: scalar, of {_native.instruction_sets()[0]}" in output
    assert float(re.search(r"read at ([\d.]+) GB/s", output)[1]) > 0
    assert re.findall(rf"MB  (\w+)/{tiny.name}-", output) == ["weights", "tables"]


def test_weights_are_listed_and_removed(cli, tiny, tmp_path):
    assert "No converted weights" in cli("weights", "info")[1]
    other = write_model(tmp_path / "other")
    *_, kept = (load(*model).backend.weights.path for model in [(other, "q8"), (other, "q4"), (tiny, "q8")])
    assert cli("weights", "info")[1].count(" MB  ") == 3
    assert cli("weights", "clear", "--model", other)[1].count("Removed") == 2
    assert stored_weights() == [kept]
    assert (other / "model.safetensors").exists()

    partial = kept.rename(f"{kept}.partial")  # as a killed conversion leaves it
    assert f" {partial.stat().st_size / 1e6:.1f} MB  {kept}" in cli("weights", "info")[1]
    cli("weights", "clear")
    assert not partial.exists()
