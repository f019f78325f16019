"""The families that the native core runs, each told by how it differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.checkpoint.settings import Settings


def _qwen_windows(settings: Settings, layer: int) -> bool:
    return bool(settings.get("use_sliding_window")) and layer >= settings.size("max_window_layers", 28, least=0)


def _gemma_windows(settings: Settings, layer: int) -> bool:
    return (layer + 1) % settings.size("sliding_window_pattern", 6) > 0


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers', for what a config leaves out
    activation: str = "silu"
    qkv_bias: bool = False
    qk_norm: bool = False  # of each query and key
    outer_norms: bool = False  # of what the attention and the MLP add
    gain_offset: float = 0  # safetensors hold each norm's gains less this
    scaled_embedding: bool = False  # by the root of its width
    fused_mlp: bool = False  # one tensor holds the gate, then the up projection
    partial_rotary: bool = False
    windowed: Callable[[Settings, int], bool] | None = None  # whether a layer slides, if the config has a window
    window_theta: float | None = None  # such layers have a rotary embedding of their own, which is not scaled


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
LLAMA = Family({"max_position_embeddings": 2048})
FAMILIES = {
    "llama": LLAMA,
    "mistral": Family(
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}, windowed=lambda *_: True
    ),
    "qwen2": Family(_QWEN, qkv_bias=True, windowed=_qwen_windows),
    "qwen3": Family(_QWEN | {"head_dim": 128}, qk_norm=True, windowed=_qwen_windows),
    "gemma3_text": Family(
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        activation="gelu_pytorch_tanh",
        qk_norm=True,
        outer_norms=True,
        gain_offset=1,
        scaled_embedding=True,
        windowed=_gemma_windows,
        window_theta=1e4,
    ),
    "phi3": Family(
        {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        fused_mlp=True,
        partial_rotary=True,
        windowed=lambda *_: True,
    ),
}
