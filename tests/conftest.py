import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import kernel_checks
from support.models import write_model

from forerun.cli import main

# Triton reads this when it is imported. Its interpreter runs the GPU's kernels on the CPU.
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"


# Fixtures that compile in the background, and whether this machine has their tools.
CPP_CHECKS = {"checks_of_kernels": kernel_checks.POSSIBLE, "checks_with_sanitizers": kernel_checks.CAN_SANITIZE}


# Left out of `pytest -m "not slow"`: compilers, clusters, training, PyTorch, real models, and other processes.
SLOW = (
    *(
        f"backends/test_{name}"
        for name in (
            "accuracy",
            "chain",
            "contract",
            "other_cpus",
            "prompt_scores",
            "sanitizers",
            "torch",
            "tuned_check",
        )
    ),
    *(
        f"server/test_{name}"
        for name in ("anthropic", "clients", "cluster", "guards", "models", "ollama", "page", "responses", "stress")
    ),
    *(f"released/test_{name}" for name in ("commands", "server")),
    "backends/test_weights_file",
    "bench/",
    "chat/test_real_templates",
    "checkpoint/test_hub",
    "portable/",
    *(f"cli/test_{name}" for name in ("chat", "info", "library")),
    "api/test_examples",
    "drafters/test_draft_model.py::test_tokens_are",
    "test_dropin",
    "test_field_faults",
    "train/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")
    items.sort(key=lambda item: any(name in item.fixturenames for name in CPP_CHECKS))


@pytest.fixture(scope="session")
def cpp_builds(tmp_path_factory):
    """A pool and a folder. The pool has one thread, since checks share builds."""
    pool = ThreadPoolExecutor(1)
    yield pool, tmp_path_factory.mktemp("cpp")
    pool.shutdown(cancel_futures=True)


@pytest.fixture(scope="session")
def checks_of_kernels(cpp_builds):
    return kernel_checks.start(*cpp_builds)


@pytest.fixture(scope="session")
def checks_with_sanitizers(cpp_builds):
    return kernel_checks.start_sanitizers(*cpp_builds)


@pytest.fixture(scope="session", autouse=True)
def early_start(request):
    """The C++ checks take minutes of one core, so they start first and their tests come last."""
    for name, possible in CPP_CHECKS.items():
        if possible and any(name in item.fixturenames for item in request.session.items):
            request.getfixturevalue(name)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    for name in "FORERUN_ISA", "FORERUN_MODEL":
        monkeypatch.delenv(name, raising=False)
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
