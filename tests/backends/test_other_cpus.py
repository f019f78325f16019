"""The C++ core by itself: under sanitizers, and under emulation of the kernels that this CPU cannot run."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support.models import command, forerun

from forerun import _native

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64"
    or "avx2" not in _native.instruction_sets()
    or not all(map(shutil.which, ["cmake", "qemu-aarch64", "aarch64-linux-gnu-g++"]))
    or not Path("/usr/include/simde").is_dir(),
    reason="needs x86-64 with AVX2, and Debian's cmake, qemu-user, g++-aarch64-linux-gnu and libsimde-dev",
)


def kernel_check(folder, *settings, emulator=()):
    """The instruction sets that equalled the scalar kernels, and a digest of their results."""
    source = Path(__file__).parents[2]
    subprocess.run(["cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *settings], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    done = subprocess.run([*emulator, folder / "kernel_check"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    *names, digest = done.stdout.split()
    return names, digest


@pytest.fixture(scope="module")
def x86(tmp_path_factory):
    return kernel_check(tmp_path_factory.mktemp("x86"), "-DFORERUN_EMULATE_AVX512=ON")


def test_avx512_equals_the_scalar_kernels(x86):
    assert x86[0] == ["avx512vnni", "avx512", "avx2", "scalar"]


def test_neon_equals_the_scalar_kernels_and_x86(x86, tmp_path):
    cross = [
        "SYSTEM_NAME=Linux",
        "SYSTEM_PROCESSOR=aarch64",
        "CXX_COMPILER=aarch64-linux-gnu-g++",
        "EXE_LINKER_FLAGS=-static",
    ]
    found = kernel_check(
        tmp_path, *(f"-DCMAKE_{setting}" for setting in cross), emulator=["qemu-aarch64", "-cpu", "neoverse-n1"]
    )
    assert found == (["neon", "scalar"], x86[1])
    without_dot_product = subprocess.check_output(
        ["qemu-aarch64", "-cpu", "cortex-a72", tmp_path / "kernel_check"], text=True
    )
    assert without_dot_product.split() == ["scalar", x86[1]]


def test_the_sanitizers_find_nothing(x86, tmp_path):
    flags = "-Og -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    assert kernel_check(tmp_path, f"-DCMAKE_CXX_FLAGS_RELEASE={flags}") == (_native.instruction_sets(), x86[1])


def test_the_package_runs_on_a_cpu_without_avx(tiny):
    arguments = "run", "hi", "--model", tiny, "--max-tokens", 10
    assert (
        subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", *command(*arguments)]).decode()
        == forerun(*arguments)[1]
    )
