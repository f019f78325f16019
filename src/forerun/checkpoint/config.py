"""A model's shape, from its config.json."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ModelError, UnsupportedError

_MAX_SIZE = 2**20
# Options that change the arithmetic, and the one value of each that is implemented.
_FIXED_OPTIONS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "quantization_config": None,
}


@dataclass(frozen=True)
class ModelConfig:
    vocabulary: int
    context: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    tied_head: bool
    rotary_frequencies: tuple[float, ...]


def parse_config(config: dict[str, Any]) -> ModelConfig:
    if config.get("model_type") != "llama":
        raise UnsupportedError(
            f"the architecture {config.get('model_type')!r} is not supported by the native core; only 'llama' is"
        )
    for option, implemented in _FIXED_OPTIONS.items():
        if config.get(option) not in (None, implemented):
            raise UnsupportedError(f"config.json: the option {option} is only supported as {implemented!r}")
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads, head_dim = _size(config, "num_key_value_heads", heads), _size(config, "head_dim", hidden // heads, 1024)
    if heads % kv_heads or head_dim % 2:
        raise ModelError("config.json: num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    return ModelConfig(
        vocabulary=_size(config, "vocab_size"),
        context=_size(config, "max_position_embeddings", 2048, 2**24),
        layers=_size(config, "num_hidden_layers", most=1024),
        hidden=hidden,
        intermediate=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=_positive(config, "rms_norm_eps", 1e-6),
        tied_head=bool(config.get("tie_word_embeddings")),
        rotary_frequencies=tuple(_rotary_frequencies(config, head_dim).tolist()),
    )


def _size(config: dict[str, Any], key: str, default: int | None = None, most: int = _MAX_SIZE) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 1 <= value <= most:
        raise ModelError(f"config.json: {key} must be a whole number from 1 to {most}, not {value!r}")
    return value


def _positive(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = config.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < 1e30:
        raise ModelError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def _rotary_frequencies(config: dict[str, Any], head_dim: int) -> NDArray[np.float32]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict) or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError(f"config.json: the rotary parameters {rope!r} are not supported")
    theta = _positive(rope, "rope_theta", config.get("rope_theta", 10000.0))
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= _positive(rope, "factor")
        case "llama3":
            low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
            turns = _positive(rope, "original_max_position_embeddings") * frequencies / (2 * math.pi)
            kept = np.interp(turns, [low, high], [0, 1])
            frequencies *= kept + (1 - kept) / _positive(rope, "factor")
        case other:
            raise UnsupportedError(f"config.json: the rope_type {other!r} is not supported")
    return frequencies.astype(np.float32)
