"""What the checks share: running a program, getting a Python, and building with clang."""

import os
import subprocess
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(sysconfig.get_path("scripts"))
UV = TOOLS / "uv"
TOOLCHAIN = ROOT / "cmake" / "zig.cmake"
ZIG = Path(sysconfig.get_path("purelib"), "ziglang", "zig")
STABLE_ABI, NEWEST_PYTHON = "3.12", "3.15"
TEST_TOOLS = ("ml-dtypes", "pytest>=9", "pytest-timeout")
PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider")
_HUNG_SECONDS = 1800


def run(*command: object, cwd: Path = ROOT, **environment: str) -> str:
    """Its output is a pipe, as Wine takes no other. It is shown only if the program fails."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | environment,
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=_HUNG_SECONDS,
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout}\n{' '.join(map(str, command))} ended with status {done.returncode}")
    return done.stdout


def show_last_line(output: str) -> None:
    print(output.splitlines()[-1], flush=True)


@contextmanager
def timed(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{what}: {time.perf_counter() - start:.1f} s", flush=True)


def conda_python(folder: Path, version: str, platform: str = "linux-64") -> Path:
    """The folder of conda-forge's Python."""
    prefix = folder / f"python{version}-{platform}"
    channel = "--override-channels", "-c", "conda-forge"
    run("micromamba", "create", "-qy", "-p", prefix, "--platform", platform, *channel, f"python={version}")
    return prefix


def build_wheel(folder: Path, target: str, tag: str, **definitions: object) -> Path:
    """A stable-ABI wheel for zig's `target`. `definitions` tell CMake of that system's Python.

    The kernel check is left in `folder / "build"`.
    """
    python = conda_python(folder, STABLE_ABI) / "bin" / "python"
    definitions |= {"FORERUN_TARGET": target, "FORERUN_ZIG": ZIG}
    settings = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    settings += [f"-Ccmake.toolchain-file={TOOLCHAIN}", f"-Cbuild-dir={folder / 'build'}", "-Cinstall.strip=false"]
    settings += ["-Cbuild.targets=_native;kernel_check"]
    run(UV, "build", "--wheel", "-p", python, "-o", folder / "built", *settings, _PYTHON_HOST_PLATFORM=tag)
    [wheel] = (folder / "built").glob("*.whl")
    return wheel
