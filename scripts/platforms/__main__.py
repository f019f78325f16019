"""Builds Forerun for other systems and other versions, and tests each build, all on x86-64 Linux.

    python scripts/platforms CHECK...

Run it with the Python of a development install. docs/install.md says what each check needs.
"""

import argparse
import tempfile
import time
from pathlib import Path

import emulated
import installs

CHECKS = {
    check.__name__: check
    for check in (
        *(installs.lowest, installs.newest, installs.manylinux, installs.source),
        *(emulated.compiles, emulated.windows, emulated.aarch64),
    )
}

parser = argparse.ArgumentParser(
    epilog="\n".join(f"{name:10} {check.__doc__}" for name, check in CHECKS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("checks", nargs="+", choices=CHECKS)
for name in parser.parse_args().checks:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        CHECKS[name](Path(folder))
    print(f"The check {name} passed in {time.perf_counter() - start:.0f} s.", flush=True)
