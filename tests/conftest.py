import os

import pytest
from support.models import write_model

from forerun.backends.llama import library
from forerun.cli import main

# Triton reads this when it is imported. Its interpreter runs the GPU's kernels on the CPU.
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"
# By default Ray's workers give way to any build that runs beside them, and then miss Serve's deadlines.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112


# With `-n`, the longest files go first, so that all workers end together.
LONGEST = ("backends/test_sanitizers", "backends/test_other_cpus", "server/test_cluster", "backends/test_contract")
LONGEST += ("batch/", "train/", "safe_defaults/", "backends/test_t", "checkpoint/test_hub", "cli/", "server/")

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
    "server/test_agents",
    "server/test_connect",
    "server/test_several_models",
    "batch/",
    "backends/test_weights_file",
    "bench/",
    "runtime/test_disk_cache",
    "chat/test_real_templates",
    "checkpoint/test_hub",
    "llama/",
    "portable/",
    "safe_defaults/",
    *(f"cli/test_{name}" for name in ("chat", "drafters", "info", "library")),
    "api/test_examples",
    "drafting/test_draft_model.py::test_tokens_are",
    "test_dropin",
    "test_field_faults",
    "train/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(SLOW):
            item.add_marker("slow")
        if item.nodeid.startswith("tests/llama/"):
            item.add_marker("llama")
        if item.get_closest_marker("llama") and (missing := library.lack()):
            item.add_marker(pytest.mark.skip(reason=f"it needs {missing}"))
    items.sort(
        key=lambda item: next((at for at, start in enumerate(LONGEST) if f"/{start}" in item.nodeid), len(LONGEST))
    )


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with the most tests first


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, request):
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    for name in "FORERUN_ISA", "FORERUN_MODEL":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("forerun.backends.choice._GPU_DRIVERS", ())  # tests that want a GPU ask for it
    if not request.node.get_closest_marker("llama"):  # the others run alike with the extra and without
        monkeypatch.setattr(library, "PACKAGE", "absent")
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
