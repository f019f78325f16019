"""What a model family can say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import Tensor
from forerun.errors import UnsupportedError
from forerun.models.config import ModelConfig
from forerun.models.layers import Attention, Layer
from forerun.models.settings import Settings

ByName = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How its tensors in one kind of file differ from what naming.py expects there."""

    names: Mapping[str, str] = field(default_factory=dict)  # a * stands for an expert's number
    rearranged: Callable[[ByName, ModelConfig], ByName] = lambda by_name, config: by_name  # once they are renamed
    gain_offset: float = 0  # is added to each norm's stored weights
    interleaved_rotary: bool = False  # the rows of Q and K are ordered for a RoPE that rotates neighbours
    transposed_experts: bool = False  # their stacks are [expert, input, output], which `rearranged` undoes
    tiled_values: bool = False  # as in a Recurrence


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What its GGUF files may leave unsaid."""

    pre_tokenizers: Mapping[str, str] = field(default_factory=dict)  # by a token that only such a vocabulary has
    whole_words: bool = False  # as in a PreTokenizer, whichever is named
    strips_space_after: Callable[[str], bool] = lambda token: False  # for SentencePiece's added tokens
    templates: tuple[str, ...] = ()  # the built-in ones that its models use, the likeliest first


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults describe a pre-norm decoder with RoPE and a gated MLP. A family states how it differs."""

    model_types: tuple[str, ...] = ()  # in config.json
    gguf_architecture: str | None = None
    layer: Callable[[Settings, int], Layer] = lambda settings, index: Layer(
        settings.attention(index), settings.mlp(index)
    )
    whole: Callable[[Settings], dict[str, Any]] = lambda settings: {}  # the fields of the ModelConfig that it reads
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for what a config.json leaves out
    gguf_defaults: Mapping[str, Any] = field(default_factory=dict)
    normalised_config: Callable[[Metadata], Metadata] = lambda config: config  # where config.json has several forms
    safetensors: Layout = Layout()
    gguf: Layout = Layout()
    vocabulary: Vocabulary = Vocabulary()
    mtp: bool = False  # a checkpoint may have a layer for multi-token prediction
    tuned_gpu_path: bool = False  # the Triton kernels in backends/pytorch compute these layers

    def config(self, settings: Settings, **stated: Any) -> ModelConfig:
        """`stated` are the fields that the file's reader has found."""
        layers, whole = tuple(self.layer(settings, index) for index in range(settings.layers)), self.whole(settings)
        if not (attentions := [layer.mixer for layer in layers if isinstance(layer.mixer, Attention)]):
            raise UnsupportedError("a model needs at least one layer with attention")
        if "activation" not in whole:
            settings.require("hidden_act", "silu")
        if "logit_cap" not in whole:
            settings.require("final_logit_softcapping", None)
        return ModelConfig(
            family=self,
            max_context=settings.rope(partial=True).max_context,
            hidden=settings.hidden,
            layers=layers,
            attention=min(attentions, key=lambda one: bool(one.window)),
            intermediate=whole.pop("intermediate", None) or settings.mlp(settings.layers - 1).width,
            **stated | whole,
        )


PLAIN = Family()
