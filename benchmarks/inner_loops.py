"""llvm-mca's estimate of the integer kernels' inner loops, on CPUs that are not at hand. It knows nothing of memory."""

import argparse
import re
import subprocess
from pathlib import Path

AVX2 = "g++ -DFORERUN_X86 -mavx2 -mfma -mf16c"
ARM = "aarch64-linux-gnu-g++ -DFORERUN_NEON -march=armv8.2-a+dotprod"
SETS = {
    "avx2": (AVX2, ["alderlake", "znver3"]),
    "avxvnni": (f"{AVX2} -DFORERUN_VNNI -mavxvnni", ["alderlake"]),
    "avx512vnni": (f"{AVX2} -DFORERUN_VNNI -DFORERUN_AVX512 -march=icelake-server", ["icelake-server", "znver4"]),
    "neon": (ARM, ["neoverse-n2", "neoverse-v1", "neoverse-v2"]),
    "i8mm": (f"{ARM}+i8mm", ["neoverse-n2", "neoverse-v1", "neoverse-v2"]),
}
FORMATS = "q4_k", "q6_k", "q4", "q8_0"
ROWS = 4
SOURCE = """
#include "kernels/matmul.h"
using namespace forerun;
using namespace forerun::FORERUN_ISA;
template <Format Kind, int Rows>
constexpr auto kernel() {
  if constexpr (has_spans(Kind)) return span_tile<Kind, 1, Rows, IntegerBlock>;
  else if constexpr (kSumsFitRegisters) return sweep_in_registers<Kind, 1, Rows>;
  else return sweep_in_memory<Kind, Rows>;
}
[[gnu::used]] auto used = kernel<Format::KIND, ROWS>();
"""
# Without the pairing of the codes, which all of a pass's rows share.
I8MM = """
#include "kernels/i8mm.cpp"
using namespace forerun;
template <Format Kind, int Rows>
constexpr auto kernel() {
  if constexpr (has_spans(Kind)) return i8mm::span_tile<Kind, Rows>;
  else return i8mm::block_tile<Kind, Rows>;
}
[[gnu::used]] auto used = kernel<Format::KIND, ROWS>();
"""


def run(command, text):
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def loop_over_blocks(assembly):
    """The function's longest loop, less any loop within it: that one is for further tiles."""
    name = re.search(r"^\w*used:\s+\.\w+\s+(\S+)", assembly, re.MULTILINE)[1]
    function = assembly.split(f"\n{name}:")[1].split(".size")[0]
    lines = [line for line in function.splitlines() if not re.match(r"\s*(\.[a-z]|#|//|$)", line)]
    places = {line[:-1]: place for place, line in enumerate(lines) if line.endswith(":")}
    ends = [(places.get(line.split()[-1].split(",")[-1], place), place) for place, line in enumerate(lines)]
    loops = [range(start, end + 1) for start, end in ends if start < end]
    outer = max(loops, key=len)
    inner = {at for loop in loops if loop[0] > outer[0] and loop[-1] < outer[-1] for at in loop}
    return "\n".join(lines[at] for at in outer if at not in inner)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llvm_mca", help="version 18 or later")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    options = parser.parse_args()
    flags = f"-O3 -std=c++20 -ffp-contract=off -DROWS={ROWS} -S -o - -xc++ -".split()
    print(f"Cycles for {ROWS} rows, 16 outputs and 32 inputs:", *FORMATS)
    for name in options.sets:
        compiler, cpus = SETS[name]
        command = [*compiler.split(), f"-I{Path(__file__).parents[1] / 'csrc'}", f"-DFORERUN_ISA={name}", *flags]
        source = I8MM if name == "i8mm" else SOURCE
        loops = [loop_over_blocks(run([*command, f"-DKIND={kind}"], source)) for kind in FORMATS]
        for cpu in cpus:
            mca = [options.llvm_mca, f"-mcpu={cpu}", f"-mtriple={'aarch64' if 'neoverse' in cpu else 'x86_64'}"]
            cycles = [int(re.search(r"Total Cycles: +(\d+)", run(mca, loop))[1]) / 100 for loop in loops]
            print(f"{name:11}{cpu:15}", *(f"{one:6.0f}" for one in cycles), flush=True)


if __name__ == "__main__":
    main()
