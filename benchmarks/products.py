"""Each kernel's share of the floor: a loop of only its multiplications and additions. For x86, on one core."""

import argparse
import subprocess
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import results

from forerun import _native

HERE = Path(__file__).parent
AVX2 = "-DFORERUN_X86 -mavx2 -mfma -mf16c -mprfchw"
AVX512 = f"{AVX2} -DFORERUN_AVX512 -mavx512f -mavx512bw -mavx512vl"
FLAGS = {
    "avx512vnni": f"{AVX512} -DFORERUN_VNNI -mavx512vnni",
    "avx512": AVX512,
    "avxvnni": f"{AVX2} -DFORERUN_VNNI -mavxvnni",
    "avx2": AVX2,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usable = [isa for isa in FLAGS if isa in _native.instruction_sets()]
    parser.add_argument("--sets", nargs="+", choices=usable, default=usable)
    parser.add_argument("--rows", nargs="+", default=["8", "96"])
    results.add_option(parser)
    options = parser.parse_args()
    rows = defaultdict(dict)
    for isa in options.sets:
        with TemporaryDirectory() as folder:
            flags = f"-O3 -std=c++20 -ffp-contract=off -fno-math-errno -DFORERUN_ISA={isa} {FLAGS[isa]}".split()
            program = Path(folder, "products")
            subprocess.run(
                ["c++", *flags, f"-I{HERE.parent / 'csrc'}", HERE / "products.cpp", "-o", program], check=True
            )
            for line in subprocess.check_output([program, *options.rows], text=True).splitlines():
                name, count, _, ratio = line.split()
                rows[isa, count] |= {"Kernels": f"`{isa}`", "Rows": count, name: f"{1 / float(ratio):.0%}"}
    results.report(options.save, list(rows.values()))


if __name__ == "__main__":
    main()
