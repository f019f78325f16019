"""A model's hyperparameters, whichever kind of file they came from."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

from forerun.config import MAX_TREE_NODES
from forerun.errors import ModelError
from forerun.models.layers import Attention, Experts, Layer, Mlp
from forerun.models.rotary import Rotary

if TYPE_CHECKING:
    from forerun.models.family import Family

MAX_EXPERTS = 2**16
_MTP_WINDOW = 2048


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: "Family"
    vocab_size: int
    max_context: int
    hidden: int
    epsilon: float
    tied_head: bool
    layers: tuple[Layer, ...]
    # The sizes by which the model is known, and from which its heads take theirs.
    attention: Attention  # its first, or its first without a window
    intermediate: int
    activation: str = "silu"
    embedding_scale: float = 1
    residual_scale: float = 1  # of what each part of a layer adds
    logit_scale: float = 1
    logit_cap: float = 0  # a soft one; 0 for none
    layer_embedding: int = 0  # the width of the embedding that a token has for each layer
    mtp_layers: int = 0  # that follow the others in a GGUF file. They only draft

    def __post_init__(self) -> None:
        experts = sum(one.feed_forward.count for one in self.layers if isinstance(one.feed_forward, Experts))
        if experts > MAX_EXPERTS:
            raise ModelError(f"the layers have {experts} experts in all; the limit is {MAX_EXPERTS}")
        for sliding, first in self.attention_kinds.items():
            alike = [one for one in self._attentions if bool(one.window) == sliding]
            if any((one.kv_heads, one.head_dim) != (first.kv_heads, first.head_dim) for one in alike):
                raise ModelError("layers may differ in their head_count_kv only if one has a window and the other none")
            # In an assistant, all layers read the keys of another model.
            if first.projections == "q" and any(one.projections != "q" for one in self._attentions):
                raise ModelError("a layer shares the keys of an earlier one of its kind, and there is none")

    @property
    def _attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def attention_kinds(self) -> dict[bool, Attention]:
        """The first with a window, and the first without, by that. Those of one kind share their pages."""
        return {bool(one.window): one for one in reversed(self._attentions)}

    @property
    def window(self) -> int:
        return max((one.window for one in self._attentions), default=0)

    @cached_property
    def experts(self) -> Experts | None:
        """Layers that have experts have them alike."""
        return next((one.feed_forward for one in self.layers if isinstance(one.feed_forward, Experts)), None)

    @property
    def arithmetic(self) -> str:
        """All that it decides of what the weights compute."""
        return repr(
            [self.family.model_types, *(getattr(self, one.name) for one in fields(self) if one.name != "family")]
        )

    def with_attention(self, changed: Callable[[int, Attention], Attention]) -> "ModelConfig":
        """`changed` is given each layer's number and attention."""
        layers = (
            replace(layer, mixer=changed(index, layer.mixer)) if isinstance(layer.mixer, Attention) else layer
            for index, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))

    def mtp(self) -> "ModelConfig":
        """The model's MTP layer. Its window is our own: it bounds the layer's cache, and only drafts can suffer."""
        layer = replace(self.layers[-1], mixer=replace(self.attention, window=_MTP_WINDOW))
        context = self.max_context + MAX_TREE_NODES  # a tree is cut to the model's context only once it has grown
        return replace(self, max_context=context, layers=(layer,), mtp_layers=0)

    def block(self, layers: int) -> "ModelConfig":
        """The Augmenting Block of this model's heads: plain layers, in this model's sizes."""
        own = self.attention
        still = (0.0,) * (own.head_dim // 2 - len(own.rotary.frequencies))
        attention = Attention(
            heads=own.heads,
            kv_heads=own.kv_heads,
            head_dim=own.head_dim,
            scale=own.head_dim**-0.5,
            rotary=Rotary(own.rotary.frequencies + still),
        )
        return replace(
            self,
            layers=(Layer(attention, Mlp(self.intermediate)),) * layers,
            attention=attention,
            activation="silu",
            residual_scale=1,
            layer_embedding=0,
        )
