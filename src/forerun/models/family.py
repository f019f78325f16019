"""What a model family can say about itself."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults describe a pre-norm decoder with RoPE and a gated MLP. A family states how it differs."""

    model_types: tuple[str, ...] = ()  # in config.json
    gguf_architecture: str | None = None

    # Its layers.
    activation: str = "silu"
    qkv_bias: bool = False
    all_biases: bool = False  # attention's output, the router and the experts have them too
    qk_norm: bool = False
    value_norm: bool = False  # without gains
    sinks: bool = False  # each head has the score of one more key, whose value is zero
    gated_attention: bool = False  # its outputs are scaled by sigmoids, whose logits come with the queries
    delta_net: bool = False  # most layers have a Gated DeltaNet in place of attention
    mtp: bool = False  # a checkpoint may have a layer for multi-token prediction
    shared_expert: bool = False  # beside the routed ones
    mlp_beside_experts: bool = False  # a layer with experts also has a plain MLP, and each has norms of its own
    layer_scales: bool = False  # each layer ends by scaling the residual stream
    capped_logits: bool = False  # its config may give a soft cap
    output_norms: bool = False  # on the outputs of the attention and the MLP, before they join the residual stream
    scaled_embedding: bool = False  # by the square root of its width
    partial_rotary: bool = False  # RoPE may cover only a part of each head
    window_theta: float | None = None  # layers with a sliding window have an unscaled RoPE of their own, with this base
    tuned_gpu_path: bool = False  # the Triton kernels in backends/pytorch compute these layers

    # config.json and safetensors.
    text_config: Callable[[Metadata], Metadata] = lambda config: config  # the part that describes the text model
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for what a config leaves out
    fixed_options: Mapping[str, Any] = field(default_factory=dict)  # the one value of each that is implemented
    json_fields: Callable[[Metadata], dict[str, Any]] = lambda config: {}  # of the ModelConfig, that it reads itself
    activation_key: str | None = "hidden_act"
    has_window: Callable[[Metadata, int], bool] | None = None  # for each layer, if the config has a sliding_window
    has_experts: Callable[[Metadata, int], bool] | None = None  # for each layer; in GGUF, all have them
    expert_width_key: str = "intermediate_size"
    expert_norm_key: str | None = None  # whether the chosen experts' weights add up to 1; without a key they do
    score_divisor_key: str | None = None  # attention scores are divided by the square root of this, not of head_dim
    safetensors_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from naming.py's
    safetensors_rearranged: Callable[[dict[str, Tensor]], dict[str, Tensor]] = lambda by_name: by_name
    gain_offset: float = 0  # is added to each norm's stored weights

    # GGUF.
    gguf_settings: Callable[[Metadata], Metadata] = lambda header: header  # in the form that most families have
    gguf_fields: Callable[[Metadata, Collection[str]], dict[str, Any]] = lambda header, tensors: {}  # as json_fields
    gguf_unread: tuple[str, ...] = ()  # what the names of tensors that are no part of the text model start with
    gguf_template: str = ""  # for a file that has no chat template
    gguf_keys: tuple[str, ...] = ()  # header keys that it understands, beside the common ones
    gguf_switches: tuple[str, ...] = ()  # header keys that must not be false
    gguf_window_pattern: int = 0  # every nth layer has full attention, unless the header says otherwise
    gguf_score_divisor: Callable[[Metadata], float | None] = lambda header: None  # None for head_dim
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from naming.py's
    gguf_interleaved_rotary: bool = False  # the rows of Q and K are ordered for a RoPE that rotates neighbours
    # For a file that names no pre-tokenizer: a token by which the family's vocabulary is known, and the one it needs.
    gguf_pre_tokenizers: Mapping[str, str] = field(default_factory=dict)
    gguf_strips_space_after: Callable[[str], bool] = lambda token: False  # for SentencePiece's added tokens


PLAIN = Family()
