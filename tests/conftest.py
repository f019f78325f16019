import os

import pytest
from support.models import write_model

from forerun.cli import main

# Triton reads this when it is imported. Its interpreter runs the GPU's kernels on the CPU.
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("FORERUN_ISA", raising=False)
    monkeypatch.setattr("forerun.backends.choice._GPU_DRIVERS", ())  # tests that want a GPU ask for it
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model folder that no test may change."""
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and returns its status, output and errors."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
