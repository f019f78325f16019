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
_ARM = [
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    "-DCMAKE_EXE_LINKER_FLAGS=-static",
]
_LACKING = {"avx2", "avxvnni", "avx512", "avx512vnni", "amx"} - set(_native.instruction_sets())
_ASAN = [
    f"-DFORERUN_UNUSED_KERNELS={';'.join(sorted(_LACKING))}",
    "-DCMAKE_CXX_FLAGS_RELEASE=-Og -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    " -D_GLIBCXX_ASSERTIONS",  # ASan does not see an overflow from one member of a struct into the next
]
_TSAN = ["-DCMAKE_CXX_FLAGS_RELEASE=-O1 -fsanitize=thread"]


def _in_spare_time(*command):
    done = subprocess.run(["nice", "-n", "19", *command], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _run(program, folder, settings, launcher=(), arguments=()):
    """The words that it printed."""
    _in_spare_time("cmake", "-S", Path(__file__).parents[2], "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *settings)
    _in_spare_time("cmake", "--build", folder, "--target", program)
    return _in_spare_time(*launcher, folder / program, *arguments).split()


def _check(folder, settings, emulator=()):
    """The instruction sets that equalled the scalar kernels, and a digest of their results."""
    *names, digest = _run("kernel_check", folder, settings, emulator)
    return names, digest


def _on_older_arms(folder):
    """The instruction sets of a CPU without i8mm, and of one without the dot product too. Each has run one format."""
    return [
        _run("kernel_check", folder, _ARM, ["qemu-aarch64", "-cpu", cpu], ["quick"])[:-1]
        for cpu in ("neoverse-n1", "cortex-a72")
    ]


def _under_tsan(folder):
    """Older runtimes cannot start where addresses are randomised widely. Some containers forbid turning that off."""
    fixed = ["setarch", platform.machine(), "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*fixed, "true"], capture_output=True).returncode == 0
    return _run("pool_check", folder, _TSAN, fixed if allowed else ())


def start_sanitizers(pool, folder):
    """A future for each check of the drafter and of the thread pool."""
    return {
        "draft": pool.submit(_run, "draft_check", folder / "sanitized", _ASAN),
        "pool": pool.submit(_under_tsan, folder / "tsan"),
        # TSan does not support threads in the child of a process that has threads.
        "fork": pool.submit(_run, "pool_check", folder / "sanitized", _ASAN, arguments=["fork"]),
    }


def start(pool, folder):
    """A future for each check of the kernels."""
    return {
        "x86": pool.submit(_check, folder / "x86", ["-DFORERUN_EMULATE_AVX512=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O1"]),
        "arm": pool.submit(_check, folder / "arm", _ARM, ["qemu-aarch64", "-cpu", "max"]),
        "older arms": pool.submit(_on_older_arms, folder / "arm"),
        "sanitized": pool.submit(_check, folder / "sanitized", _ASAN),
    }
