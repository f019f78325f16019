"""Hidden states, copied from the library's graph while it is computed.

Its own functions for this reach a third of the families that the native core has, and never the last layer's output.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun import _native
from forerun.backends.llama.context import Row
from forerun.backends.llama.library import ggml, started
from forerun.core.protocols import StateNeeds
from forerun.core.sampling import Floats
from forerun.errors import ModelError

_EMBEDDINGS = "embd", "model.embed_tokens", "model.input_embed", "inp_scaled"  # the names that graphs give it


class StateReader:
    def __init__(self, layers: int, width: int) -> None:
        functions = map(ggml, ("ggml_get_name", "ggml_nbytes", "ggml_backend_tensor_get"))
        self._taps = _native.GraphTaps(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
        self._layers, self._width = layers, width
        self._names = ["embd", *(f"l_out-{layer}" for layer in range(layers))]  # of each layer's input, and the output
        self._has_every_row: list[bool] = []

    @property
    def settings(self) -> dict[str, Any]:
        """For the context."""
        callback = started().ggml_backend_sched_eval_callback(self._taps.callback)
        return {"cb_eval": callback, "cb_eval_user_data": self._taps.address}

    def watch_all(self) -> None:
        self._taps.watch([*_EMBEDDINGS, *self._names[1:]])

    def learn(self, rows: int) -> bool:
        """After a pass of so many rows and one output, under `watch_all`. False if a state did not show."""
        names = [*_EMBEDDINGS, *self._names[1:]]
        counts = {name: len(self._taps.take(at)) / 4 / self._width for at, name in enumerate(names)}
        self._names[0] = max(_EMBEDDINGS, key=counts.__getitem__)
        self._has_every_row = [counts[name] == rows for name in self._names]
        self._taps.watch([])
        return all(counts[name] in (1, rows) for name in self._names[1:])

    def _wanted(self, needs: StateNeeds) -> list[int]:
        return [*needs.taps, *[self._layers] * needs.last]

    def needs_outputs(self, needs: StateNeeds) -> bool:
        """Whether every row must be an output, as the last layers compute no others."""
        return needs.every_node and not all(self._has_every_row[state] for state in self._wanted(needs))

    def watch(self, needs: StateNeeds | None) -> None:
        self._taps.watch([self._names[state] for state in self._wanted(needs)] if needs else [])

    def read(self, needs: StateNeeds, rows: Sequence[Row]) -> Floats:
        """[row, state, channel], with zeros for what has not been computed."""
        values = np.zeros((len(rows), len(needs.taps) + 1, self._width), np.float32)
        outputs = [at for at, row in enumerate(rows) if row.is_output]
        for at in range(len(self._wanted(needs))):
            found = np.frombuffer(self._taps.take(at), np.float32).reshape(-1, self._width)
            if len(found) not in (len(rows), len(outputs)):
                raise ModelError("llama.cpp's library did not give a hidden state")
            values[slice(None) if len(found) == len(rows) else outputs, at] = found
        return values
