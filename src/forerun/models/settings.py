"""What a config.json or a GGUF header states, behind one interface, so that a family describes its layers once."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

from forerun.checkpoint.metadata import MAX_HEAD_DIM, MAX_LAYERS, MAX_SIZE, Metadata
from forerun.errors import UnsupportedError
from forerun.models.layers import Attention, Experts, Mlp
from forerun.models.rotary import Rotary

_NOTHING = Metadata({}, "")


class Rope(NamedTuple):
    rotary: Rotary
    max_context: int  # in which it holds
    parameters: Metadata  # the part of the file that describes it


class Settings(ABC):
    """A setting has two keys: first config.json's, then GGUF's. A kind of file that lacks it has an empty one."""

    is_gguf: bool
    tensors: Collection[str] = ()  # their names, in a GGUF file

    def __init__(self, stated: Metadata) -> None:
        self._stated = stated
        self.json, self.gguf = (_NOTHING, stated) if self.is_gguf else (stated, _NOTHING)
        self.hidden = self.size("hidden_size", "embedding_length")
        self.heads = self.size("num_attention_heads", "attention.head_count")
        self.head_dim = self.size("head_dim", "attention.key_length", self.hidden // self.heads, MAX_HEAD_DIM)
        self._blocks = self.layers = self.size("num_hidden_layers", "block_count", most=MAX_LAYERS)

    def key(self, json: str, gguf: str) -> str:
        return gguf if self.is_gguf else json

    def size(self, json: str, gguf: str, default: int | None = None, most: int = MAX_SIZE, least: int = 1) -> int:
        return self._stated.size(self.key(json, gguf), default, most, least)

    def size_at(self, index: int, json: str, gguf: str, default: int | None = None, least: int = 1) -> int:
        """In a GGUF file it may be a list, with one for each layer."""
        if not isinstance(self.gguf.get(gguf), list):
            return self.size(json, gguf, default, least=least)
        own = {gguf: self.gguf.items(gguf, int, self._blocks)[index]}
        return Metadata(own, self.gguf.where).size(gguf, least=least)

    def factor(self, json: str, gguf: str, default: float) -> float:
        """A zero stands for none."""
        key = self.key(json, gguf)
        return self._stated.positive(key) if self._stated.get(key) else default

    def flag(self, json: str, gguf: str, default: bool) -> bool:
        return bool(self._stated.get(self.key(json, gguf), default))

    def require(self, option: str, implemented: object) -> None:
        """Of config.json."""
        require(self.json, option, implemented)

    def attention(self, index: int, **traits: Any) -> Attention:
        if not traits.get("qkv_bias"):
            self.require("attention_bias", False)
        if "window" not in traits:
            self.require("sliding_window", None)
        stated: dict[str, Any] = {
            "heads": self.heads,
            "kv_heads": self.size_at(index, "num_key_value_heads", "attention.head_count_kv", self.heads),
            "head_dim": self.head_dim,
            "scale": self.head_dim**-0.5,
            "rotary": traits.get("rotary") or self.rope().rotary,
        }
        return Attention(**stated | traits)

    def mlp(self, index: int, json: str = "intermediate_size", gguf: str = "feed_forward_length") -> Mlp:
        return Mlp(self.size_at(index, json, gguf))

    def experts(self, index: int, width_key: str = "intermediate_size", **traits: Any) -> Experts:
        function = 2 if traits.get("sigmoid") else 1
        if (self.gguf.get("expert_gating_func") or function) != function:
            self.gguf.refuse("expert_gating_func", str(function))
        own_width = self.gguf.get("expert_feed_forward_length")
        stated: dict[str, Any] = {
            "count": self.size("num_local_experts", "expert_count"),
            "used": self.size("num_experts_per_tok", "expert_used_count"),
            "width": self.size_at(
                index, width_key, "expert_feed_forward_length" if own_width else "feed_forward_length"
            ),
            "normalised": self.flag("", "expert_weights_norm", True),
            "scale": self.factor("", "expert_weights_scale", 1),
        }
        return Experts(**stated | traits)

    @abstractmethod
    def window(self, index: int, slides: bool) -> int:
        """A layer's, or 0. `slides` is the family's rule, for a file that does not say which layers have one."""

    @abstractmethod
    def is_recurrent(self, index: int, usually: bool) -> bool:
        """Likewise."""

    @abstractmethod
    def rope(self, *, partial: bool = False) -> Rope:
        """Only with `partial` may it cover a part of each head."""

    @abstractmethod
    def window_rotary(self, theta: float, head_dim: int) -> Rotary:
        """For a family whose layers with a window have their own, by default with this base."""

    @abstractmethod
    def ignore(self, *starts: str) -> None:
        """The GGUF keys that start so do nothing in this model."""


def require(config: Metadata, option: str, implemented: object) -> None:
    if config.get(option, implemented) != implemented:
        raise UnsupportedError(f"config.json: the option {option} is only supported as {implemented!r}")
