"""Safetensors, whole or sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.tensors import Tensor, Tensors
from forerun.errors import ModelError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from None


def weight_files(files: ModelFiles) -> list[Path]:
    if whole := files.find(_WHOLE):
        return [whole]
    if not files.find(_INDEX):
        raise files.missing(f"{_WHOLE} or {_INDEX}")
    places = files.read_json(_INDEX).get("weight_map")
    if not isinstance(places, dict) or not all(
        isinstance(name, str) and Path(name).name == name for name in places.values()
    ):
        raise ModelError(f"the weight_map in {_INDEX} must name files that lie beside it")
    return [files.require(name) for name in sorted(set(places.values()))]


def _read_rows(path: Path, name: str, start: int, stop: int) -> NDArray[Any]:
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

    # Opened anew each time, or every page read would stay mapped and count as this process's memory.
    with _opened(path) as file:
        return np.asarray(file.get_slice(name)[start:stop])


def read_safetensors(paths: list[Path]) -> Tensors:
    by_name = {}
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                view = file.get_slice(name)
                by_name[name] = Tensor(name, view.get_dtype(), tuple(view.get_shape()), partial(_read_rows, path, name))
    return Tensors(paths, by_name)
