"""Builds and runs `csrc/tests/kernel_check.cpp`: for emulated AVX-512, for NEON under qemu, and with sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

from forerun import _native

POSSIBLE = (
    platform.machine() == "x86_64"
    and "avx2" in _native.instruction_sets()
    and all(map(shutil.which, ["cmake", "qemu-aarch64", "aarch64-linux-gnu-g++"]))
    and Path("/usr/include/simde").is_dir()
)
_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
]
_SANITIZERS = "-Og -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def _in_spare_time(*command):
    done = subprocess.run(["nice", "-n", "19", *command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _check(folder, settings, emulator=()):
    """The instruction sets that equalled the scalar kernels, and a digest of their results."""
    _in_spare_time("cmake", "-S", Path(__file__).parents[2], "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *settings)
    _in_spare_time("cmake", "--build", folder)
    *names, digest = _in_spare_time(*emulator, folder / "kernel_check").split()
    return names, digest


def start(pool, folder):
    """A future for each check. The pool has one thread, since two of them share a build."""
    return {
        "x86": pool.submit(_check, folder / "x86", ["-DFORERUN_EMULATE_AVX512=ON"]),
        "arm": pool.submit(_check, folder / "arm", _ARM, ["qemu-aarch64", "-cpu", "neoverse-n1"]),
        "old arm": pool.submit(_check, folder / "arm", _ARM, ["qemu-aarch64", "-cpu", "cortex-a72"]),
        "sanitized": pool.submit(_check, folder / "sanitized", [f"-DCMAKE_CXX_FLAGS_RELEASE={_SANITIZERS}"]),
    }
