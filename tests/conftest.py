import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import kernel_checks
from support.models import write_model

from forerun.cli import main

# Triton reads this when it is imported. Its interpreter runs the GPU's kernels on the CPU.
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"


def needs_kernel_checks(item):
    return "checks_of_kernels" in item.fixturenames


def pytest_collection_modifyitems(items):
    items.sort(key=needs_kernel_checks)


@pytest.fixture(scope="session")
def checks_of_kernels(tmp_path_factory):
    pool = ThreadPoolExecutor(1)
    yield kernel_checks.start(pool, tmp_path_factory.mktemp("kernels"))
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="session", autouse=True)
def early_start(request):
    """The kernels' checks take minutes of one core, so they start first and their tests come last."""
    if kernel_checks.POSSIBLE and any(map(needs_kernel_checks, request.session.items)):
        request.getfixturevalue("checks_of_kernels")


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
