"""A dry load in another process. The library meets many an odd header with an assertion, which would end this one."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from forerun.backends.llama.context import Offload, load_model, new_context
from forerun.checkpoint.source_file import SourceFile
from forerun.errors import ModelError

_ASSERTION = re.compile(r"\.(?:c|cpp|h):\d+: (.*\S)")


def check_survivable(paths: Sequence[Path], name: str, **settings: Any) -> None:
    """The settings are those of llama_context_params."""
    stamps = tuple(SourceFile(path).stamp() for path in paths)
    if cause := _fatal_cause(json.dumps([list(map(str, paths)), settings]), stamps):
        raise ModelError(f"llama.cpp's library cannot load {name}: {cause}")


@lru_cache(64)
def _fatal_cause(work: str, _stamps: tuple[str, ...]) -> str:
    command, quiet = [sys.executable, "-P", "-m", __name__], {"GGML_NO_BACKTRACE": "1"}  # or it starts a debugger
    trial = subprocess.run(command, input=work, capture_output=True, errors="replace", env=os.environ | quiet)
    if trial.returncode in (0, 1):  # an exception will come again in this process, with its message
        return ""
    found = _ASSERTION.search(trial.stderr)
    return found[1][:300] if found else f"it crashes, with the status {trial.returncode}"


def _rehearse(paths: list[str], settings: dict[str, Any]) -> None:
    new_context(load_model(list(map(Path, paths)), "", Offload(), no_alloc=True), "", **settings)


if __name__ == "__main__":
    _rehearse(*json.load(sys.stdin))
    os._exit(0)  # Metal aborts at exit if anything is left
