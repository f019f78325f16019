"""Other systems: Windows under Wine, aarch64 Linux under qemu, and macOS as far as a compiler goes."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import (
    PYTEST,
    ROOT,
    STABLE_ABI,
    TEST_TOOLS,
    TOOLCHAIN,
    UV,
    ZIG,
    build_wheel,
    conda_python,
    run,
    show_last_line,
)

_WINDOWS = "x86_64-windows-gnu"
# Rust's libraries take their random numbers from a function that Wine 8 lacks.
_PROCESS_PRNG = """
int SystemFunction036(void* data, unsigned size);
__declspec(dllexport) int ProcessPrng(void* data, unsigned long long size) { return SystemFunction036(data, size); }
"""


def compiles(folder: Path) -> None:
    """Every C++ file compiles without a warning for arm64 macOS, and the system's own for Windows."""
    import nanobind

    mac, strict = "aarch64-macos.14.0", ["-O0", "-Werror"]
    toolchain = f"-DCMAKE_TOOLCHAIN_FILE={TOOLCHAIN}", f"-DFORERUN_ZIG={ZIG}", f"-DFORERUN_TARGET={mac}"
    run("cmake", "-S", ROOT, "-B", folder, *toolchain, f"-DCMAKE_CXX_FLAGS=-g0 {' '.join(strict)}")
    run("cmake", "--build", folder, "--parallel", os.cpu_count(), "--target", "core")
    headers = conda_python(folder, STABLE_ABI, "osx-arm64") / "include" / f"python{STABLE_ABI}"
    flags = (
        "-std=c++20",
        "-g0",
        "-Wall",
        "-Wextra",
        *strict,
        "-DPy_LIMITED_API=0x030C0000",
        "-DFORERUN_ISA=scalar",
        '-DFORERUN_KERNELS_DIGEST=""',
        "-Icsrc",
    )
    includes = "-isystem", headers, "-isystem", nanobind.include_dir()
    jobs = [(mac, file) for part in ("bindings", "draft", "tests") for file in ROOT.glob(f"csrc/{part}/*.cpp")]
    jobs += [(_WINDOWS, file) for file in (ROOT / "csrc/system/windows.cpp", *ROOT.glob("csrc/runtime/*.cpp"))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiling = [
            pool.submit(run, ZIG, "c++", "-target", target, *flags, *includes, "-c", file, "-o", folder / f"{at}.o")
            for at, (target, file) in enumerate(jobs)
        ]
    for job in compiling:
        job.result()


def windows(folder: Path) -> None:
    """The kernel check and the wheel's tests, with conda-forge's Python for Windows."""
    python = conda_python(folder, STABLE_ABI, "win-64")
    libraries = {"Python_LIBRARY": python / "libs/python312.lib", "Python_SABI_LIBRARY": python / "libs/python3.lib"}
    wheel = build_wheel(
        folder, _WINDOWS, "win-amd64", Python_INCLUDE_DIR=python / "include", SKBUILD_SOSABI="", **libraries
    )
    packages = python / "Lib" / "site-packages"
    _install(wheel, "x86_64-pc-windows-msvc", packages)
    settings = {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's own C library comes with that Python. Wine's WMI crashes it, and Wine's debugger would wait.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;wbemprox=d;winedbg.exe=d",
        "HF_HOME": str(folder / "hub"),
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine reports that it made them, and makes none
        "HF_HUB_ETAG_TIMEOUT": "60",
    }
    run("wine", "winecfg", "-v", "win10", **settings)
    (folder / "random.c").write_text(_PROCESS_PRNG)
    run(
        ZIG,
        "cc",
        "-target",
        _WINDOWS,
        "-O2",
        "-shared",
        folder / "random.c",
        "-ladvapi32",
        "-o",
        python / "bcryptprimitives.dll",
    )
    (packages / "wine.pth").write_text("import _winapi; del _winapi.CopyFile2\n")  # Wine 8 lacks that too
    _expect_the_digest(run("wine", folder / "build" / "kernel_check.exe", **settings))
    # At an overflow of the stack, Wine ends the thread where Windows ends the process.
    tests = "tests/portable", "-k", "not overflow_of_the_stack"
    show_last_line(run("wine", python / "python.exe", *PYTEST, *tests, **settings))


def aarch64(folder: Path) -> None:
    """The wheel's logits and answers, with conda-forge's Python for aarch64."""
    python = conda_python(folder, STABLE_ABI, "linux-aarch64")
    headers = python / "include" / f"python{STABLE_ABI}"
    wheel = build_wheel(folder, "aarch64-linux-gnu.2.28", "linux-aarch64", Python_INCLUDE_DIR=headers)
    _install(wheel, "aarch64-manylinux_2_31", python / "lib" / f"python{STABLE_ABI}" / "site-packages")
    # `max` has i8mm. Without SVE, which Forerun does not use, the other libraries are emulated far faster.
    qemu = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "max,sve=off,pauth=off"
    _expect_the_digest(run(*qemu, folder / "build" / "kernel_check"))
    show_last_line(run(*qemu, python / "bin" / "python", *PYTEST, "tests/portable/test_same_bits.py"))


def _install(wheel: Path, platform: str, packages: Path) -> None:
    foreign = "--python-platform", platform, "--python-version", STABLE_ABI
    run(UV, "pip", "install", *foreign, "--target", packages, wheel, *TEST_TOOLS)


def _expect_the_digest(output: str) -> None:
    *names, digest = output.split()
    assert digest == (ROOT / "csrc/tests/kernel_check.digest").read_text().strip(), output
    print(f"These kernels give the bits of x86-64 Linux: {', '.join(names)}", flush=True)
