"""Builds and runs the programs in `csrc/tests`: for emulated AVX-512, for NEON under qemu, and with sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

from forerun import _native

CAN_SANITIZE = platform.system() == "Linux" and bool(shutil.which("cmake"))
POSSIBLE = (
    CAN_SANITIZE
    and platform.machine() == "x86_64"
    and "avx2" in _native.instruction_sets()
    and all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-g++"]))
    and Path("/usr/include/simde").is_dir()
)
# The builds for other systems are held to it too. It changes only with the arithmetic, or the check.
DIGEST = (Path(__file__).parents[2] / "csrc/tests/kernel_check.digest").read_text().strip()
EMULATED_X86 = ["-DFORERUN_EMULATE_AVX512=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]
ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
]
_LACKING = {"avx2", "avxvnni", "avx512", "avx512vnni", "amx"} - set(_native.instruction_sets())
ASAN = [
    f"-DFORERUN_UNUSED_KERNELS={';'.join(sorted(_LACKING))}",
    "-DCMAKE_CXX_FLAGS_RELEASE=-Og -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    " -D_GLIBCXX_ASSERTIONS",  # ASan does not see an overflow from one member of a struct into the next
]
TSAN = ["-DCMAKE_CXX_FLAGS_RELEASE=-O1 -fsanitize=thread"]


def _output(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(program, folder, settings, launcher=(), arguments=()):
    """Builds it, and gives the words that it printed."""
    _output("cmake", "-S", Path(__file__).parents[2], "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *settings)
    _output("cmake", "--build", folder, "--target", program)
    return _output(*launcher, folder / program, *arguments).split()


def check_kernels(folder, settings, emulator=()):
    """The instruction sets that equalled the scalar kernels, and a digest of their results."""
    *names, digest = run("kernel_check", folder, settings, emulator)
    return names, digest


def without_random_addresses():
    """TSan's older runtimes cannot start where addresses are randomised widely. Some containers forbid this."""
    fixed = ["setarch", platform.machine(), "-R"]
    return (
        fixed
        if shutil.which("setarch") and not subprocess.run([*fixed, "true"], capture_output=True).returncode
        else ()
    )
