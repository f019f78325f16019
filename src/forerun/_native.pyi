import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Tokens = NDArray[np.int32]
_Bytes = NDArray[np.uint8]
_Feeds = Sequence[tuple[KvCache, list[int], list[int], int, int]]

PANEL: int
REWIND: int
KERNELS_DIGEST: str
RANKS: int

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    q8 = 3
    q4 = 4
    q8_0 = 5
    q4_1 = 6
    q5_0 = 7
    q5_1 = 8
    iq4_nl = 9
    mxfp4 = 10
    iq4_xs = 11
    q2_k = 12
    q3_k = 13
    q4_k = 14
    q5_k = 15
    q6_k = 16

class Activation(enum.Enum):
    silu = 0
    gelu_tanh = 1
    clamped_swiglu = 2

class Projects(enum.Enum):
    queries = 0
    keys = 1
    values = 2

def packed_bytes(format: Format, outputs: int, inputs: int, /) -> int: ...
def keep_freed_memory() -> None: ...
def return_large_blocks() -> None: ...
def instruction_sets() -> list[str]: ...
def catch_bus_errors() -> None: ...
def core_counts() -> tuple[int, int]: ...
def read_strings(data: bytes, at: int, count: int, /) -> tuple[list[str], int]: ...
def last_merges(joined: list[str], tokens: list[str], /) -> list[tuple[str, str]]: ...
def live_merges(merges: list[tuple[str, str]], /) -> list[bool]: ...

class MappingGuard:
    def __init__(self, mapping: _Bytes) -> None: ...
    @property
    def lost(self) -> bool: ...

class GraphTaps:
    def __init__(self, name_of: int, size_of: int, read: int, /) -> None: ...
    def watch(self, names: list[str], /) -> None: ...
    def take(self, tap: int, /) -> bytes: ...
    @property
    def callback(self) -> int: ...
    @property
    def address(self) -> int: ...

class Cpu:
    def __init__(self, isa: str, threads: int, patient: bool = True) -> None: ...
    def pack(self, rows: _Floats, first: int, outputs: int, format: Format, out: _Bytes) -> bool: ...
    def repack(self, rows: _Bytes, first: int, outputs: int, inputs: int, format: Format, out: _Bytes) -> bool: ...
    def unpack(self, matrix: PackedMatrix, rows: list[int], out: _Floats) -> None: ...
    def linear(self, matrix: PackedMatrix, panels: _Tokens, rows: _Floats, out: _Floats) -> None: ...
    def multiply(self, left: _Floats, right: _Floats, out: _Floats) -> bool: ...
    def top_k(self, logits: _Floats, tokens: _Tokens, probabilities: _Floats) -> None: ...
    def fork(self, cache: KvCache, length: int, /) -> KvCache: ...
    def stream(self, data: _Bytes, /) -> None: ...

class PackedMatrix:
    def __init__(self, data: _Bytes, format: Format, outputs: int, inputs: int, /) -> None: ...
    def adapted(self, down: _Bytes, up: _Bytes, firsts: NDArray[np.int32]) -> PackedMatrix: ...

class CacheType(enum.Enum):
    f32 = 0
    f16 = 1
    q8 = 2

class KvCache:
    is_long: bool
    @property
    def dropped(self) -> int: ...
    def pages(self, sliding: bool) -> list[_Bytes]: ...
    def states(self) -> list[_Bytes]: ...
    def blank(self, length: int, dropped: int) -> KvCache: ...
    @property
    def length(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def state_bytes(self) -> int: ...
    @property
    def earliest(self) -> int: ...
    def token_bytes(self, sliding: bool) -> int: ...

class RecurrentKind(enum.Enum):
    delta_net = 0
    mamba = 1
    convolution = 2

class AttentionShape:
    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        window: int,
        frequencies: Sequence[float],
        gain: float,
        long_frequencies: Sequence[float],
        query_growth: float,
        period: int,
    ) -> None: ...

class Layers:
    def __init__(
        self,
        hidden: int,
        heads: int,
        max_context: int,
        epsilon: float,
        attention_scale: float,
        residual_scale: float,
        gated_attention: bool,
        activation: Activation,
        value_norm: bool,
        full: AttentionShape,
        sliding: AttentionShape,
        cache_type: CacheType,
    ) -> None: ...
    def add(
        self,
        attention_norm: _Floats,
        qkv: Sequence[PackedMatrix],
        qkv_bias: _Floats,
        query_norm: _Floats,
        key_norm: _Floats,
        projects: Projects,
        sliding: bool,
        rotates: bool,
        sinks: _Floats,
        out_bias: _Floats,
        out: PackedMatrix,
        out_norm: _Floats,
        mlp_norm: _Floats,
        gate_up: Sequence[PackedMatrix],
        down: PackedMatrix,
        down_norm: _Floats,
        scale: float,
    ) -> None: ...
    def add_embeddings(self, table: PackedMatrix, projection: PackedMatrix, norm: _Floats) -> None: ...
    def add_intake(self, gate: PackedMatrix, projection: PackedMatrix, norm: _Floats) -> None: ...
    def add_router(
        self,
        norm: _Floats,
        matrix: PackedMatrix,
        used: int,
        normalised: bool,
        sigmoid: bool,
        bias: _Floats,
        scales: _Floats,
        gate_bias: _Floats,
        up_bias: _Floats,
        down_bias: _Floats,
        out_norm: _Floats,
    ) -> None: ...
    def add_shared_expert(
        self,
        logit: PackedMatrix | None,
        norm: _Floats,
        gate_up: Sequence[PackedMatrix],
        down: PackedMatrix,
        out_norm: _Floats,
    ) -> None: ...
    def add_recurrence(
        self,
        kind: RecurrentKind,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        taps: int,
        tiled: bool,
        convolution: _Floats,
        rates: _Floats,
        step_bias: _Floats,
        norm: _Floats,
        convolution_bias: _Floats,
        skips: _Floats,
    ) -> None: ...
    def add_convolutions(
        self, taps: int, mixer: tuple[PackedMatrix, _Floats], mlp: tuple[PackedMatrix, _Floats]
    ) -> None: ...
    def read_blocks(self, full_bidirectional: bool, sliding_bidirectional: bool) -> None: ...
    def borrow_caches(self, like: KvCache, /) -> None: ...

class DraftLayers:
    def __init__(self, cpu: Cpu, layers: Layers, /) -> None: ...
    def open(self) -> KvCache: ...
    def forward(self, batch: _Feeds, inputs: _Floats, outputs: _Floats) -> None: ...
    def add_context(self, batch: _Feeds, context: _Floats, norm: _Floats) -> None: ...

class Kept(enum.Enum):
    output_nodes = 0
    all_taps = 1
    all_nodes = 2

class Model:
    def __init__(
        self,
        cpu: Cpu,
        layers: Layers,
        embedding: PackedMatrix,
        embedding_scale: float,
        final_norm: _Floats,
        head: PackedMatrix,
        logit_cap: float,
    ) -> None: ...
    @property
    def logits_stride(self) -> int: ...
    def open(self) -> KvCache: ...
    def forward(self, batch: _Feeds, logits: _Floats, kept: Kept = ..., taps: Sequence[int] = ()) -> None: ...
    def states(self, out: _Floats) -> None: ...
    def commit(self, cache: KvCache, path: list[int], /) -> None: ...

class Intake(enum.Enum):
    none = 0
    add = 1
    attention = 2
    mlp = 3
    join = 4
    beside = 5

class HeadSpec:
    def __init__(
        self,
        state_width: int,
        token_width: int,
        state_part: int,
        input_epsilon: float,
        entry: Intake,
        decoder: Intake,
        groups: int,
        mlps: int,
        levels: int,
        residual_levels: bool,
        normed_residual: bool,
        carries_output: bool,
    ) -> None: ...

class Head:
    def __init__(
        self, cpu: Cpu, block: Layers, spec: HeadSpec, matrices: dict[str, PackedMatrix], vectors: dict[str, _Floats], /
    ) -> None: ...
    def open(self) -> KvCache: ...
    def forward(
        self, level: int, batch: _Feeds, states: _Floats, tokens: _Floats, carried: _Floats, outputs: _Floats
    ) -> None: ...
    def commit(self, cache: KvCache, path: list[int], /) -> None: ...

class Drafter:
    tokens_seen: int
    def __init__(self, vocab_size: int, slots: int, uses: int, /) -> None: ...
    @property
    def slots(self) -> _Bytes: ...
    @property
    def weights(self) -> _Floats: ...
    def adopt(self, slots: _Bytes, /) -> None: ...

class Draft:
    def __init__(
        self,
        drafter: Drafter,
        prediction: list[int],
        prompt_length: int,
        temperature: float,
        /,
        respellings: list[int] = ...,
    ) -> None: ...
    @property
    def length(self) -> int: ...
    def extend(self, tokens: list[int], /) -> None: ...
    def begin(self, draws: list[NDArray[np.int32]], /) -> None: ...
    def expand(
        self, nodes: int, floor: float, prices: Sequence[float], width: int, after_parent: bool, depth: int, /
    ) -> tuple[list[int], list[int], float, float]: ...
    def add_rankings(self, top: _Tokens, probabilities: _Floats, source: int, /) -> None: ...
    def grow(self, nodes: int, floor: float, /) -> tuple[list[int], list[int], list[float], list[int]]: ...
    def observe(
        self, tokens: list[int], parents: list[int], path: list[int], last: int, top: _Tokens, probabilities: _Floats, /
    ) -> None: ...
    def observe_prompt(self, end: int, top: _Tokens, probabilities: _Floats, /) -> None: ...
