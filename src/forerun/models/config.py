"""A model's hyperparameters, whichever kind of file they came from."""

from dataclasses import dataclass, replace

from forerun.config import MAX_TREE_NODES
from forerun.errors import ModelError, UnsupportedError
from forerun.models.family import PLAIN, Family
from forerun.models.rotary import Rotary

MAX_EXPERTS, MAX_USED_EXPERTS = 2**16, 16
MAX_TAPS = 16
DELTA = "linear_attn"  # in the names of a recurrent layer's tensors
_HEAD_UNIT = 16  # the kernels' vectors
_MTP_WINDOW = 2048
_NOVELTY = 0.75  # fits runs of 2 to 16 tokens through Granite 3.1 1B-A400M to within 6%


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
    logit_cap: float = 0  # a soft one; 0 for none
    window_kv_heads: int = 0  # of the layers with a window, where they differ
    window_head_dim: int = 0
    # The last ones, which read the keys and values of the last earlier layer of their kind. In an assistant, all do.
    shared_layers: int = 0
    keys_as_values: bool = False  # in the layers without a window
    widths: tuple[int, ...] = ()  # of each layer's MLP, where they differ
    layer_embedding: int = 0  # the width of the embedding that a token has for each layer
    experts: Experts | None = None
    delta: DeltaNet | None = None
    mtp_layers: int = 0  # that follow the others in a GGUF file. They only draft

    def __post_init__(self) -> None:
        if self.delta and len(self.delta.layers) == self.layers:
            raise UnsupportedError("a model needs at least one layer with attention")
        for kv_heads, head_dim in self.heads_of(sliding=False), self.heads_of(sliding=True):
            if self.heads % kv_heads or head_dim % 2:
                raise ModelError(
                    f"the {kv_heads} key heads must divide the {self.heads} attention heads, "
                    f"and their width of {head_dim} must be even"
                )
        if set(self.windows) != set(self.windows[: self.layers - self.shared_layers] or self.windows):
            raise ModelError("a layer shares the keys of an earlier one of its kind, and there is none")

    @property
    def layers(self) -> int:
        return len(self.windows)

    def heads_of(self, *, sliding: bool) -> tuple[int, int]:
        """How many KV heads the layers of a kind have, and how wide all their heads are."""
        own = (self.window_kv_heads, self.window_head_dim) if sliding else (0, 0)
        return own[0] or self.kv_heads, own[1] or self.head_dim

    def projections(self, layer: int) -> str:
        """Which of "qkv" it computes."""
        if layer >= self.layers - self.shared_layers:
            return "q"
        return "qk" if self.keys_as_values and not self.windows[layer] else "qkv"

    def qkv_rows(self, layer: int) -> dict[str, int]:
        kv_heads, head_dim = self.heads_of(sliding=bool(self.windows[layer]))
        parts = [*["gate"] * self.family.gated_attention, *self.projections(layer)]
        return {f"self_attn.{part}_proj": (kv_heads if part in "kv" else self.heads) * head_dim for part in parts}

    def mtp(self) -> "ModelConfig":
        """The model's MTP layer. Its window is our own: it bounds the layer's cache, and only drafts can suffer."""
        experts = self.experts and replace(self.experts, layers=(0,))
        context = self.max_context + MAX_TREE_NODES  # a tree is cut to the model's context only once it has grown
        return replace(self, max_context=context, windows=(_MTP_WINDOW,), experts=experts, delta=None, mtp_layers=0)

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
            window_kv_heads=0,
            window_head_dim=0,
            shared_layers=0,
            keys_as_values=False,
            widths=(),
            layer_embedding=0,
            experts=None,
            delta=None,
        )
