"""Installing on this system: the range of versions that pyproject.toml allows, the wheel, and the source."""

import re
import sys
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from tools import (
    NEWEST_PYTHON,
    PYTEST,
    ROOT,
    TEST_TOOLS,
    TOOLS,
    UV,
    build_wheel,
    conda_python,
    run,
    show_last_line,
    timed,
)

# Those that use the dependencies most, need no PyTorch, and take seconds.
_TESTS = ("tests/portable", "tests/text", "tests/chat/test_special_tokens.py", "tests/released/test_release_2.py")
_TEST_PACKAGES = (*TEST_TOOLS, "sentencepiece")
_QUESTION = "run", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "--no-stdin"
_WITHOUT_EXTRAS = """
from importlib.util import find_spec
extras = [name for name in ("torch", "transformers", "ray", "openai", "matplotlib") if find_spec(name)]
assert not extras, f"the base install brought {extras}"
"""


def lowest(folder: Path) -> None:
    """The lowest version of each dependency."""
    python = _environment(folder / "env", sys.executable)
    run(UV, "pip", "install", "-p", python, "--resolution", "lowest-direct", "-r", "pyproject.toml")
    run(UV, "pip", "install", "-p", python, "--no-deps", _installed_as_wheel(folder))
    _test(python)


def newest(folder: Path) -> None:
    """The newest version of each, with no extra to hold one back."""
    python = _environment(folder / "env", sys.executable)
    run(UV, "pip", "install", "-p", python, "--upgrade", _installed_as_wheel(folder))
    _expect_an_answer(python)
    _test(python)


def manylinux(folder: Path) -> None:
    """The stable-ABI wheel: audited, installed with no compiler, and tested on the newest Python."""
    built = build_wheel(folder, "x86_64-linux-gnu.2.28", "linux-x86_64")
    repair = TOOLS / "auditwheel", "repair", "--plat", "manylinux_2_28_x86_64", "--only-plat", "--strip"
    run(*repair, "-w", ROOT / "dist", built, PATH=f"{TOOLS}:/usr/bin")
    wheel = ROOT / "dist" / built.name.replace("linux", "manylinux_2_28")
    run(TOOLS / "abi3audit", "--strict", wheel)
    python = _environment(folder / "env", conda_python(folder, NEWEST_PYTHON) / "bin" / "python")
    with timed(f"Installing {wheel.name}, with nothing cached"):
        run(UV, "pip", "install", "-p", python, "--no-cache", wheel, cwd=folder, PATH="")
    _expect_an_answer(python)
    run(
        "qemu-x86_64",
        "-cpu",
        "Nehalem",
        python,
        "-c",
        "import forerun._native as n; assert n.instruction_sets() == ['scalar']",
    )
    _test(python)


def source(folder: Path) -> None:
    """Installing from the sdist on the newest Python, and from the last commit by its URL."""
    run(UV, "build", "--sdist", "-o", folder)
    for name, place, base in (
        ("sdist", next(folder.glob("*.tar.gz")), conda_python(folder, NEWEST_PYTHON) / "bin" / "python"),
        ("git", f"git+{ROOT.as_uri()}", sys.executable),
    ):
        python = _environment(folder / name, base)
        with timed(f"Building and installing from {name}, with nothing cached"):
            run(UV, "pip", "install", "-p", python, "--no-cache", place, cwd=folder)
        _expect_an_answer(python)


def _environment(place: Path, python: str | Path) -> Path:
    run(UV, "venv", "--no-project", "-p", python, place)
    return place / "bin" / "python"


def _installed_as_wheel(folder: Path) -> Path:
    """So that nothing is compiled again. The install must not be an editable one."""
    installed = distribution("forerun")
    tag = re.findall(r"Tag: (\S+)", installed.read_text("WHEEL") or "")[0]
    path = folder / f"forerun-{installed.version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file in installed.files or ():
            if file.parts[0] != ".." and file.suffix != ".pyc" and file.name != "direct_url.json":  # pip made these
                wheel.write(str(file.locate()), str(file))
    return path


def _expect_an_answer(python: Path) -> None:
    """From the installed command, outside the checkout, with no extra and no other program on the path."""
    place = python.parents[1]
    run(python, "-c", _WITHOUT_EXTRAS, cwd=place)
    output = run(python.with_name("forerun"), *_QUESTION, cwd=place, PATH="", FORERUN_HOME=str(place / "home"))
    assert "Paris" in output, output


def _test(python: Path) -> None:
    """The tests' own packages may not move a version."""
    (pins := python.parents[1] / "pins.txt").write_text(
        run(UV, "pip", "freeze", "-q", "-p", python, "--exclude", "forerun")
    )
    run(UV, "pip", "install", "-p", python, "-c", pins, *_TEST_PACKAGES)
    show_last_line(run(python, *PYTEST, *_TESTS))
