"""A model that is loaded in the library, and a context on it."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.llama.library import Gpu, ggml, listening, started
from forerun.core.sampling import Floats
from forerun.errors import ModelError, ModelLostError

_EXPERTS = r"^blk\.({})\.ffn_(up|down|gate|gate_up)_(ch)?exps"
_ALL_MEMORY: Any = type("Floats", (ctypes.c_float * 2**32,), {})  # a type for each size would pile up
_NO_ROOM = 1  # as a result of llama_decode
_OUT_OF_MEMORY = ("failed to allocate", "unable to allocate", "out of memory", "bad_alloc", "outof")


class Offload(NamedTuple):
    gpus: Sequence[Gpu] = ()
    layers: int = -1  # the last so many are on the GPUs, the output layer being one. -1 for all
    cpu_experts: Sequence[int] = ()  # the layers whose experts stay on the CPU


class Row(NamedTuple):
    token: int
    position: int
    sequences: Sequence[int]
    is_output: bool


class _Batch:
    """The arrays of a llama_batch. They are made once, and filled without NumPy, whose every call costs a step more."""

    def __init__(self, library: Any, rows: int, sequences: int) -> None:
        numbers: list[Any] = [(ctypes.c_int32 * rows)() for _ in range(3)]
        self._tokens, self._positions, self._counts = numbers
        self._ids, self._starts = (ctypes.c_int32 * (rows * sequences))(), (ctypes.c_size_t * (rows + 1))()
        self._outputs: Any = (ctypes.c_int8 * rows)()
        self._types = dict(library.llama_batch._fields_)
        arrays: dict[str, Any] = {
            "token": self._tokens,
            "pos": self._positions,
            "n_seq_id": self._counts,
            "seq_id": self._starts,
        }
        self._fields = {name: ctypes.cast(array, self._types[name]) for name, array in arrays.items()}
        self._batch = library.llama_batch(logits=self._outputs, **self._fields)

    def of(self, rows: Sequence[Row], embeddings: Floats | None) -> Any:
        batch, count, size = self._batch, len(rows), ctypes.sizeof(ctypes.c_int32)
        self._tokens[:count], self._positions[:count], sequences, self._outputs[:count] = zip(*rows, strict=True)
        self._counts[:count] = counts = list(map(len, sequences))
        self._ids[: sum(counts)] = list(chain.from_iterable(sequences))
        self._starts[: count + 1] = list(
            accumulate((size * one for one in counts), initial=ctypes.addressof(self._ids))
        )
        batch.n_tokens, batch.token, batch.embd = count, self._fields["token"], None
        if embeddings is not None:
            batch.token, batch.embd = None, ctypes.cast(embeddings.ctypes.data, self._types["embd"])
        return batch


def _made(make: Callable[[], int | None], what: str) -> int:
    with listening() as log:
        if handle := make():
            return handle
    if any(word in text.lower() for _, text in log for word in _OUT_OF_MEMORY):
        raise MemoryError(f"llama.cpp's library has no memory for {what}")
    raise ModelError(f"llama.cpp's library cannot load {what}: {log.cause}")


def load_model(paths: Sequence[Path], name: str, offload: Offload, **settings: Any) -> int:
    """The settings are those of llama_model_params."""
    library = started()
    params = library.llama_model_default_params()
    devices = (ctypes.c_void_p * (len(offload.gpus) + 1))(*(gpu.handle for gpu in offload.gpus))
    pattern = ctypes.create_string_buffer(_EXPERTS.format("|".join(map(str, offload.cpu_experts))).encode())
    overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), ggml("ggml_backend_cpu_buffer_type")())
    params.devices, params.n_gpu_layers = ctypes.addressof(devices), offload.layers if offload.gpus else 0
    params.tensor_buft_overrides = ctypes.addressof(overrides) if offload.cpu_experts else None
    # A mapped file that is overwritten would change the answers, or end the process.
    params.load_mode, params.lazy_mode = library.LLAMA_LOAD_MODE_NONE, library.LLAMA_LAZY_MODE_OFF
    for key, value in settings.items():
        setattr(params, key, value)
    files = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
    return _made(lambda: library.llama_model_load_from_splits(files, len(paths), params), name)


def new_context(model: int, name: str, **settings: Any) -> int:
    """The settings are those of llama_context_params."""
    params = started().llama_context_default_params()
    for key, value in {"kv_unified": True, **settings}.items():
        setattr(params, key, value)
    return _made(lambda: started().llama_init_from_model(model, params), name)


def _free(owned: ExitStack, lock: threading.RLock, process: int) -> None:
    if os.getpid() == process:
        with lock:
            owned.close()


class Context:
    """It owns its model. Every use of either belongs within `held`."""

    def __init__(self, model: int, name: str, adapter: Path | None = None, **settings: Any) -> None:
        self.library, self.model, self._lock, self._process = started(), model, threading.RLock(), os.getpid()
        library = self.library
        with ExitStack() as owned:
            owned.callback(library.llama_model_free, model)
            self.handle = new_context(model, name, **settings)
            owned.callback(library.llama_free, self.handle)
            if adapter:
                loaded = _made(lambda: library.llama_adapter_lora_init(model, os.fsencode(adapter)), "the adapter")
                kind = library.llama_adapter_lora_p_ctypes
                library.llama_set_adapters_lora(self.handle, (kind * 1)(loaded), 1, (ctypes.c_float * 1)(1))
            self.close = weakref.finalize(self, _free, owned.pop_all(), self._lock, self._process)
        self.close.atexit = sys.platform == "darwin"  # Metal aborts at exit if anything is left
        self.memory = library.llama_get_memory(self.handle)
        self._batch = _Batch(library, library.llama_n_batch(self.handle), library.llama_n_seq_max(self.handle))

    @contextmanager
    def held(self) -> Iterator[None]:
        if os.getpid() != self._process:  # neither a GPU's driver nor OpenMP's threads come along
            raise ModelLostError("the llama back end cannot run in a forked process; start it with spawn")
        with self._lock:
            if not self.close.alive:
                raise ModelLostError("the model has been unloaded")
            yield

    def floats_at(self, pointer: Any, rows: int, width: int) -> Floats:
        """A view of a result, which holds until the next pass."""
        memory = _ALL_MEMORY.from_address(ctypes.addressof(pointer.contents))
        memory.owner = self
        return np.ndarray((rows, width), np.float32, memory)

    def decode(self, rows: Sequence[Row], embeddings: Floats | None = None) -> bool:
        """False if the cache has no room, and is as it was. `embeddings` stand in for the tokens."""
        with listening() as log:
            result = self.library.llama_decode(self.handle, self._batch.of(rows, embeddings))
        if result not in (0, _NO_ROOM):
            raise ModelError(f"a pass failed in llama.cpp's library: {log.cause}")
        return not result
