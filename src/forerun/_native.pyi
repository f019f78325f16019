import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Tokens = NDArray[np.int32]
_Bytes = NDArray[np.uint8]

PANEL: int
RANKS: int

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8 = 3
    q4 = 4

def packed_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def instruction_sets() -> list[str]: ...

class Cpu:
    def __init__(self, isa: str, threads: int, /) -> None: ...
    def pack(self, rows: _Floats, first: int, outputs: int, format: Format, out: _Bytes) -> bool: ...
    def top_k(self, logits: _Floats, tokens: _Tokens, probabilities: _Floats) -> None: ...
    def stream(self, data: _Bytes, /) -> None: ...

class PackedMatrix:
    def __init__(self, data: _Bytes, format: Format, outputs: int, inputs: int, /) -> None: ...

class KvCache:
    @property
    def length(self) -> int: ...
    @property
    def bytes(self) -> int: ...

class Model:
    def __init__(
        self,
        cpu: Cpu,
        heads: int,
        kv_heads: int,
        context: int,
        epsilon: float,
        frequencies: _Floats,
        embedding: PackedMatrix,
        layers: Sequence[tuple[_Floats, PackedMatrix, PackedMatrix, _Floats, PackedMatrix, PackedMatrix]],
        final_norm: _Floats,
        head: PackedMatrix,
        half_cache: bool,
    ) -> None: ...
    @property
    def logits_stride(self) -> int: ...
    def open(self) -> KvCache: ...
    def forward(self, batch: Sequence[tuple[KvCache, list[int], list[int], int]], logits: _Floats) -> None: ...
    def commit(self, cache: KvCache, path: list[int], /) -> None: ...

class Drafter:
    lessons: int
    def __init__(self, vocabulary: int, slots: int, uses: int, /) -> None: ...
    @property
    def slots(self) -> _Bytes: ...
    @property
    def weights(self) -> _Floats: ...
    def adopt(self, slots: _Bytes, /) -> None: ...

class Draft:
    def __init__(self, drafter: Drafter, prediction: list[int], prompt_length: int, temperature: float, /) -> None: ...
    @property
    def length(self) -> int: ...
    def extend(self, tokens: list[int], /) -> None: ...
    def grow(
        self, nodes: int, floor: float, noise: list[_Floats], /
    ) -> tuple[list[int], list[int], list[float], list[int]]: ...
    def observe(
        self, tokens: list[int], parents: list[int], path: list[int], last: int, top: _Tokens, probabilities: _Floats, /
    ) -> None: ...
    def observe_prompt(self, end: int, top: _Tokens, probabilities: _Floats, /) -> None: ...
