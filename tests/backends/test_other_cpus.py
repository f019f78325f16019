"""The C++ core by itself, under emulation of the kernels that this CPU cannot run."""

import subprocess

import pytest
from support.kernel_checks import ARM, DIGEST, EMULATED_X86, POSSIBLE, check_kernels, run
from support.models import command, forerun

NEEDS = "needs x86-64 with AVX2, and Debian's cmake, qemu-user, g++-aarch64-linux-gnu and libsimde-dev"
pytestmark = [pytest.mark.cpp, pytest.mark.skipif(not POSSIBLE, reason=NEEDS)]


@pytest.fixture(scope="module")
def arm_build(tmp_path_factory):
    return tmp_path_factory.mktemp("arm")


def test_avx512_vnni_and_amx_equal_the_scalar_kernels(tmp_path):
    names = ["avx512vnni", "amx", "avx512", "avxvnni", "avx2", "scalar"]
    assert check_kernels(tmp_path, EMULATED_X86) == (names, DIGEST)


def test_neon_and_i8mm_equal_the_scalar_kernels_and_x86(arm_build):
    assert check_kernels(arm_build, ARM, ["qemu-aarch64", "-cpu", "max"]) == (["i8mm", "neon", "scalar"], DIGEST)


@pytest.mark.parametrize(("cpu", "names"), [("neoverse-n1", ["neon", "scalar"]), ("cortex-a72", ["scalar"])])
def test_an_older_arm_gets_only_the_kernels_that_it_can_run(arm_build, cpu, names):
    assert run("kernel_check", arm_build, ARM, ["qemu-aarch64", "-cpu", cpu], ["quick"])[:-1] == names


def test_the_package_runs_on_a_cpu_without_avx(tiny, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # which would hold NumPy to the real CPU's kernels
    arguments = "run", "hi", "--model", tiny, "--max-tokens", 10
    assert (
        subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", *command(*arguments)]).decode()
        == forerun(*arguments)[1]
    )
