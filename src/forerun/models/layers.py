"""The spec of one decoder layer: the mixer in which its tokens meet, and its feed-forward part."""

from dataclasses import dataclass

from forerun.errors import ModelError, UnsupportedError
from forerun.models.rotary import Rotary

MAX_USED_EXPERTS, MAX_TAPS = 16, 16
RECURRENT = "linear_attn"  # in the names of any recurrent mixer's tensors
_HEAD_UNIT = 16  # the kernels' vectors
_NOVELTY = 0.75  # fits runs of 2 to 16 tokens through Granite 3.1 1B-A400M to within 6%


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of the scores
    rotary: Rotary
    rotates: bool = True  # or else it knows no positions (NoPE)
    window: int = 0  # how many positions it sees; 0 for all
    # With "qk", the keys serve as values. With "q", it reads those of the last layer before it that has a window, or
    # none, as it has.
    projections: str = "qkv"
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    value_norm: bool = False  # without gains
    sinks: bool = False  # each head has the score of one more key, whose value is zero
    gated: bool = False  # its outputs are scaled by sigmoids, whose logits come with the queries

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ModelError(
                f"the {self.kv_heads} key heads must divide the {self.heads} attention heads, "
                f"and their width of {self.head_dim} must be even"
            )

    @property
    def rows(self) -> dict[str, int]:
        """Of its projection, in the core's order."""
        parts = [*["gate"] * self.gated, *self.projections]
        heads = {f"self_attn.{part}_proj": self.kv_heads if part in "kv" else self.heads for part in parts}
        return {name: count * self.head_dim for name, count in heads.items()}


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A short convolution, and then a state of key_dim by value_dim for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    tiled: bool = False  # the value heads take the key heads in turn, and not each for a group of neighbours
    convolution_bias: bool = False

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


class DeltaNet(Recurrence):
    @property
    def rows(self) -> dict[str, int]:
        rows = {"z": self.values, "b": self.value_heads, "a": self.value_heads, "qkv": self.channels}
        return {f"{RECURRENT}.in_proj_{part}": count for part, count in rows.items()}


class Mamba(Recurrence):
    """Mamba-2. Its groups are the key heads, and its B, C and x the keys, queries and values."""

    @property
    def rows(self) -> dict[str, int]:
        return {f"{RECURRENT}.in_proj": self.values + self.channels + self.value_heads}


class ShortConvolution(Recurrence):
    """Between two gates, and with no other state."""

    @classmethod
    def of(cls, width: int, taps: int) -> "ShortConvolution":
        return cls(key_heads=1, value_heads=1, key_dim=0, value_dim=width, taps=taps)

    @property
    def rows(self) -> dict[str, int]:
        return {f"{RECURRENT}.in_proj": 3 * self.values}


@dataclass(frozen=True)
class Mlp:
    width: int


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    used: int  # by each token
    width: int
    normalised: bool = True  # the weights of those used add up to 1
    sigmoid: bool = False  # gives the weights, in place of a softmax
    choice_bias: bool = False  # is added to the sigmoids to choose the experts, but not to weigh them
    scale: float = 1
    biases: bool = False  # the router and each expert's matrices have them
    shared: Mlp | None = None  # that every token uses
    gated_shared: bool = False  # by a sigmoid
    own_norms: bool = False  # around the router, the experts and the shared MLP; each expert then has a scale too

    def __post_init__(self) -> None:
        if self.used > min(self.count, MAX_USED_EXPERTS):
            raise ModelError(
                f"a token uses {self.used} of {self.count} experts; it can use at most all, and {MAX_USED_EXPERTS}"
            )

    def read_by(self, rows: int) -> float:
        return experts_read(self.count, self.used, rows)


def experts_read(count: int, used: int, rows: int) -> float:
    """About how many of them a pass reads. Neighbouring tokens choose alike, hence the exponent."""
    return float(count * (1 - (1 - used / count) ** rows**_NOVELTY))


Mixer = Attention | DeltaNet | Mamba | ShortConvolution


@dataclass(frozen=True)
class Layer:
    """Each of its two parts has a norm before it, and adds to the residual stream."""

    mixer: Mixer
    feed_forward: Mlp | Experts
    output_norms: bool = False  # each part has a norm after it too
    scaled: bool = False  # if its weights have a factor for that, it ends by scaling the residual stream
