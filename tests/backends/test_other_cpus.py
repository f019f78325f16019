"""The C++ core by itself: under sanitizers, and under emulation of the kernels that this CPU cannot run."""

import subprocess
from pathlib import Path

import pytest
from support import kernel_checks
from support.models import command, forerun

from forerun import _native

pytestmark = pytest.mark.skipif(
    not kernel_checks.POSSIBLE,
    reason="needs x86-64 with AVX2, and Debian's cmake, qemu-user, g++-aarch64-linux-gnu and libsimde-dev",
)


@pytest.fixture
def x86_digest():
    """The builds for other systems are held to it too. It changes only with the arithmetic, or the check."""
    return (Path(__file__).parents[2] / "csrc/tests/kernel_check.digest").read_text().strip()


def test_avx512_vnni_and_amx_equal_the_scalar_kernels(checks_of_kernels, x86_digest):
    names = ["avx512vnni", "amx", "avx512", "avxvnni", "avx2", "scalar"]
    assert checks_of_kernels["x86"].result() == (names, x86_digest)


def test_neon_and_i8mm_equal_the_scalar_kernels_and_x86(checks_of_kernels, x86_digest):
    assert checks_of_kernels["arm"].result() == (["i8mm", "neon", "scalar"], x86_digest)


def test_an_older_arm_gets_only_the_kernels_that_it_can_run(checks_of_kernels):
    assert checks_of_kernels["older arms"].result() == [["neon", "scalar"], ["scalar"]]


def test_the_sanitizers_find_nothing(checks_of_kernels, x86_digest):
    assert checks_of_kernels["sanitized"].result() == (_native.instruction_sets(), x86_digest)


def test_the_package_runs_on_a_cpu_without_avx(tiny):
    arguments = "run", "hi", "--model", tiny, "--max-tokens", 10
    assert (
        subprocess.check_output(["qemu-x86_64", "-cpu", "Nehalem", *command(*arguments)]).decode()
        == forerun(*arguments)[1]
    )
