"""Finding the library, its log and its devices."""

import ctypes
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import InputError, ModelError

PACKAGE = "llama-cpp-python"
VERSIONS = ("0.3.38",)  # as in the extra. Its structures change between releases, and a wrong one would crash
_GPU, _INTEGRATED_GPU = 1, 2  # ggml_backend_dev_type
_ERROR = 4  # ggml_log_level
_DEVICE_ALIASES = {"mps": "mtl", "metal": "mtl"}

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
# The bindings leave out ggml's own functions. Each has its result's type, and then its arguments'.
_GGML: dict[str, tuple[Any, ...]] = {
    "ggml_backend_reg_count": (_SIZE,),
    "ggml_backend_load_all_from_path": (None, ctypes.c_char_p),
    "ggml_backend_dev_count": (_SIZE,),
    "ggml_backend_dev_get": (_POINTER, _SIZE),
    "ggml_backend_dev_type": (ctypes.c_int, _POINTER),
    "ggml_backend_dev_name": (ctypes.c_char_p, _POINTER),
    "ggml_backend_dev_description": (ctypes.c_char_p, _POINTER),
    "ggml_backend_dev_backend_reg": (_POINTER, _POINTER),
    "ggml_backend_dev_memory": (None, _POINTER, _POINTER, _POINTER),
    "ggml_backend_cpu_buffer_type": (_POINTER,),
    "ggml_get_name": (ctypes.c_char_p, _POINTER),
    "ggml_nbytes": (_SIZE, _POINTER),
    "ggml_backend_tensor_get": (None, _POINTER, _POINTER, _SIZE, _SIZE),
}

_listening = threading.local()


class Gpu(NamedTuple):
    name: str  # such as CUDA0
    description: str
    free: int  # bytes
    shares_memory: bool  # with the CPU
    handle: int = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.description})"


class Log(list[tuple[int, str]]):
    @property
    def cause(self) -> str:
        """The first error, without the name of the function that met it."""
        first = next((text for level, text in self if level == _ERROR), "it gives no reason")
        return re.sub(r"^(\w+: +)?(error loading model[\w ]*: )*", "", first.strip())[:300]


def lack() -> str:
    """Why the library cannot be used, as the end of a sentence. Empty if it can."""
    with suppress(metadata.PackageNotFoundError):
        found = metadata.version(PACKAGE)
        return "" if found in VERSIONS else f"Forerun's extra 'llama', which would replace {PACKAGE} {found}"
    return "Forerun's extra 'llama'"


def _note(level: int, text: bytes, _: object) -> None:
    if (log := getattr(_listening, "log", None)) is not None:
        log.append((level, text.decode(errors="replace")))


_LOG_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, _POINTER)(_note)


@contextmanager
def listening() -> Iterator[Log]:
    """What the library logs on this thread meanwhile. All else that it logs is dropped."""
    outer, _listening.log = getattr(_listening, "log", None), Log()
    try:
        yield _listening.log
    finally:
        if outer is not None:
            outer += _listening.log
        _listening.log = outer


@cache
def bindings() -> Any:
    if missing := lack():
        raise InputError(f"the llama back end needs {missing}")
    try:
        from llama_cpp import llama_cpp
    except (OSError, RuntimeError) as error:  # such as a build for a driver that is gone
        raise ModelError(f"llama.cpp's library cannot be loaded: {error}") from None
    llama_cpp.llama_log_set(_LOG_CALLBACK, None)
    return llama_cpp


@cache
def ggml(name: str) -> Any:
    library = bindings()
    # Only Windows does not search a library's dependencies. Elsewhere the wheel holds each twice, under two names.
    files = [library._lib]
    if sys.platform == "win32":
        files += (library.load_shared_library(file, library._base_path) for file in ("ggml", "ggml-base"))
    function = next(getattr(file, name) for file in files if hasattr(file, name))
    function.restype, *function.argtypes = _GGML[name]
    return function


@cache
def started() -> Any:
    """The bindings, once the devices have been found."""
    if not ggml("ggml_backend_reg_count")():  # or the library would load code from the current folder
        ggml("ggml_backend_load_all_from_path")(bytes(Path(bindings()._base_path)))
    if not ggml("ggml_backend_reg_count")():
        raise ModelError("llama.cpp's library was built with no device, not even the CPU")
    bindings().llama_backend_init()
    return bindings()


def gpus(device: str | None = None) -> list[Gpu]:
    """Those that `device` names, as in cuda, cuda:1 or Vulkan0. By default, the library's first kind of GPU."""
    started()
    handles = list(map(ggml("ggml_backend_dev_get"), range(ggml("ggml_backend_dev_count")())))
    kinds = {handle: ggml("ggml_backend_dev_type")(handle) for handle in handles}
    own, integrated = ([handle for handle in handles if kinds[handle] == kind] for kind in (_GPU, _INTEGRATED_GPU))
    if device is None:
        # A build for CUDA and Vulkan lists one card twice.
        registry, best = ggml("ggml_backend_dev_backend_reg"), own or integrated
        return [_gpu(handle) for handle in best if registry(handle) == registry(best[0])]
    if device == "cpu":
        return []
    return named_among(list(map(_gpu, own + integrated)), device)


def named_among(known: list[Gpu], device: str) -> list[Gpu]:
    kind, _, number = device.lower().partition(":")
    wanted = _DEVICE_ALIASES.get(kind, kind) + number
    if found := [gpu for gpu in known if wanted in (gpu.name.lower(), gpu.name.lower().rstrip("0123456789"))]:
        return found
    names = ", ".join(["cpu", *(gpu.name for gpu in known)])
    raise InputError(f"this build of llama.cpp's library has no device {device!r}; it has {names}")


def _gpu(handle: int) -> Gpu:
    free, total = _SIZE(), _SIZE()
    ggml("ggml_backend_dev_memory")(handle, ctypes.byref(free), ctypes.byref(total))
    name, description = (
        ggml(f"ggml_backend_dev_{what}")(handle).decode(errors="replace") for what in ("name", "description")
    )
    shares = ggml("ggml_backend_dev_type")(handle) == _INTEGRATED_GPU or description.startswith("Apple")
    return Gpu(name, description, free.value, shares, handle)
