"""A model's hyperparameters, whichever kind of file they came from."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from forerun.errors import ModelError, UnsupportedError
from forerun.models.family import PLAIN, Family

MAX_EXPERTS, MAX_USED_EXPERTS = 2**16, 16
MAX_TAPS = 16
DELTA = "linear_attn"  # in the names of a recurrent layer's tensors
_HEAD_UNIT = 16  # the kernels' vectors
_MTP_WINDOW = 2048
_NOVELTY = 0.75  # fits runs of 2 to 16 tokens through Granite 3.1 1B-A400M to within 6%


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # one for each pair of a head's values that RoPE rotates
    gain: float = 1

    @classmethod
    def of(cls, theta: float, width: int) -> "Rotary":
        return cls(tuple((theta ** -(np.arange(0, width, 2) / width)).tolist()))

    def slowed(self, factors: ArrayLike, gain: float = 1) -> "Rotary":
        with np.errstate(all="ignore"):
            frequencies = np.divide(self.frequencies, factors)
        if not np.all((frequencies > 0) & (frequencies < 1e30)):
            raise ModelError("the factors of the rotary embedding must be positive numbers")
        return Rotary(tuple(frequencies.tolist()), self.gain * gain)


@dataclass(frozen=True)
class Experts:
    count: int
    used: int  # by each token
    width: int
    normalised: bool  # the weights of those used add up to 1
    layers: tuple[int, ...]  # the others have a plain MLP

    def __post_init__(self) -> None:
        if self.used > min(self.count, MAX_USED_EXPERTS):
            raise ModelError(
                f"a token uses {self.used} of {self.count} experts; it can use at most all, and {MAX_USED_EXPERTS}"
            )
        if self.count * len(self.layers) > MAX_EXPERTS:
            raise ModelError(
                f"the layers have {self.count * len(self.layers)} experts in all; the limit is {MAX_EXPERTS}"
            )

    def read_by(self, rows: int) -> float:
        """About how many of a layer's experts a pass reads. Neighbouring tokens choose alike, hence the exponent."""
        return float(self.count * (1 - (1 - self.used / self.count) ** rows**_NOVELTY))


@dataclass(frozen=True)
class DeltaNet:
    """The shape of the Gated DeltaNet layers."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    tiled: bool  # the value heads take the key heads in turn, and not each for a group of neighbours
    layers: tuple[int, ...]  # the others have attention

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ModelError(f"the {self.key_heads} recurrent key heads must divide the {self.value_heads} value heads")
        if self.key_dim % _HEAD_UNIT or self.value_dim % _HEAD_UNIT:
            raise UnsupportedError(f"a recurrent head's width must be a multiple of {_HEAD_UNIT}")

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.values

    @property
    def rows(self) -> dict[str, int]:
        """Of its projection, in the core's order."""
        rows = {"z": self.values, "b": self.value_heads, "a": self.value_heads, "qkv": self.channels}
        return {f"{DELTA}.in_proj_{part}": count for part, count in rows.items()}


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab_size: int
    max_context: int
    hidden: int
    intermediate: int  # the width of a plain MLP, or of a shared expert
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    tied_head: bool
    attention_scale: float
    windows: tuple[int, ...]  # how many positions each layer sees; 0 for all
    rotary: Rotary
    window_rotary: Rotary
    embedding_scale: float = 1
    residual_scale: float = 1  # of what the attention and the MLP add
    logit_scale: float = 1
    experts: Experts | None = None
    delta: DeltaNet | None = None
    mtp_layers: int = 0  # that follow the others in a GGUF file. They only draft

    def __post_init__(self) -> None:
        if self.delta and len(self.delta.layers) == self.layers:
            raise UnsupportedError("a model needs at least one layer with attention")
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ModelError(
                f"the {self.kv_heads} key heads must divide the {self.heads} attention heads, "
                f"and their width of {self.head_dim} must be even"
            )

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def qkv_rows(self) -> dict[str, int]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        gates = {"self_attn.gate_proj": queries} if self.family.gated_attention else {}
        return gates | {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}

    def mtp(self) -> "ModelConfig":
        """The model's MTP layer. Its window is our own: it bounds the layer's cache, and only drafts can suffer."""
        experts = self.experts and replace(self.experts, layers=(0,))
        return replace(self, windows=(_MTP_WINDOW,), experts=experts, delta=None, mtp_layers=0)

    def block(self, layers: int) -> "ModelConfig":
        """The Augmenting Block of this model's heads: plain layers, in this model's sizes."""
        still = (0.0,) * (self.head_dim // 2 - len(self.rotary.frequencies))
        rotary = Rotary(self.rotary.frequencies + still)
        return replace(
            self,
            family=PLAIN,
            attention_scale=self.head_dim**-0.5,
            windows=(0,) * layers,
            rotary=rotary,
            window_rotary=rotary,
            residual_scale=1,
            experts=None,
            delta=None,
        )
