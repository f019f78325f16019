"""Reading a model's safetensors, whole or sharded, a few rows at a time."""

import hashlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from forerun.checkpoint.files import ModelFiles
from forerun.errors import ModelError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class _Entry(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]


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


class Tensors:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self._entries: dict[str, _Entry] = {}
        for path in self.paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    view = file.get_slice(name)
                    self._entries[name] = _Entry(path, view.get_dtype(), tuple(view.get_shape()))

    @cached_property
    def revision(self) -> str:
        """A digest that changes when the files do."""
        marks = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.paths)]
        return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]

    def dtype(self, name: str, shape: tuple[int, ...]) -> str:
        """The tensor's type, once it is known to exist as floats of this shape."""
        entry = self._entries.get(name)
        if entry is None:
            raise ModelError(f"the weights lack the tensor {name}")
        if entry.shape != shape:
            raise ModelError(f"the tensor {name} has the shape {entry.shape}, but the config implies {shape}")
        if entry.dtype not in ("F32", "F16", "BF16"):
            raise ModelError(f"the tensor {name} is stored as {entry.dtype}; only F32, F16 and BF16 are read")
        return entry.dtype

    def check_all_used(self, used: Collection[str], prefix: str = "model.layers.") -> None:
        """A layer's tensor that is not read would be arithmetic left out."""
        for name in sorted(self._entries.keys() - used):
            if name.startswith(prefix) and not name.endswith("rotary_emb.inv_freq"):
                raise ModelError(f"the weights hold the tensor {name}, which their config does not account for")

    def integers(self, name: str) -> NDArray[np.int32]:
        entry = self._entries.get(name)
        if entry is None or entry.dtype != "I32" or len(entry.shape) != 1:
            raise ModelError(f"the weights lack the tensor {name}, as a list of 32-bit integers")
        with _opened(entry.path) as file:
            return np.asarray(file.get_tensor(name))

    def rows(self, name: str, start: int, stop: int | None) -> NDArray[np.float32]:
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

        # Opened anew each time, or every page read would stay mapped and count as this process's memory.
        with _opened(self._entries[name].path) as file:
            return np.asarray(file.get_slice(name)[start:stop], np.float32)
