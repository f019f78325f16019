"""A model's config.json, read as transformers reads it."""

import math
from typing import Any

import numpy as np

from forerun.checkpoint.metadata import MAX_CONTEXT, Metadata
from forerun.errors import UnsupportedError
from forerun.models.config import ModelConfig
from forerun.models.family import Family
from forerun.models.registry import BY_MODEL_TYPE
from forerun.models.rotary import Rotary, yarn_context, yarn_factors, yarn_gain
from forerun.models.settings import Rope, Settings, require

# Options that change the arithmetic, and the one value of each that is implemented.
_FIXED_OPTIONS = {
    "mlp_bias": False,
    "attn_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def with_yarn_gain(config: dict[str, Any]) -> dict[str, Any]:
    """`attn_factor` is for vLLM and SGLang, which multiply YaRN's gain by it. transformers takes only the product."""
    config = dict(config)
    for key in "rope_scaling", "rope_parameters":
        rope = Metadata(config[key] if isinstance(config.get(key), dict) else {}, f"config.json: {key}.")
        if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("attn_factor"):
            gain = rope.get("attention_factor", yarn_gain(rope.positive("factor")) * rope.positive("attn_factor"))
            others = {name: value for name, value in rope.values.items() if name != "attn_factor"}
            config[key] = others | {"attention_factor": gain}
    return config


def _family_of(config: dict[str, Any]) -> Family:
    """A model that also sees or hears may hold the text model of another family than its usual one."""
    inner = text.get("model_type") if isinstance(text := config.get("text_config"), dict) else None
    for name in config.get("model_type"), inner or config.get("model_type"):
        if not isinstance(name, str) or name not in BY_MODEL_TYPE:
            raise UnsupportedError(
                f"the architecture {name!r} is not supported by the native core, which runs {', '.join(BY_MODEL_TYPE)}"
            )
        family = BY_MODEL_TYPE[name]
    return family


def parse_config(config: dict[str, Any], family: Family | None = None) -> ModelConfig:
    """A drafter's layers are of a `family` that its model_type need not name."""
    family = family or _family_of(config)
    text = dict(Metadata(config, "config.json: ").within("text_config", config).values)
    older = {"num_local_experts": text["num_experts"]} if text.get("num_experts") is not None else {}
    stated = family.normalised_config(Metadata({**family.defaults, **text, **older}, "config.json: "))
    for option, implemented in _FIXED_OPTIONS.items():
        require(stated, option, implemented)
    return family.config(
        _JsonSettings(stated),
        vocab_size=stated.size("vocab_size"),
        epsilon=stated.positive("rms_norm_eps", 1e-6),
        tied_head=bool(stated.get("tie_word_embeddings") or config.get("tie_word_embeddings")),
    )


class _JsonSettings(Settings):
    is_gguf = False

    def window(self, index: int, slides: bool) -> int:
        if self.json.get("sliding_window") is None or not self._is_of_type(index, slides, _SLIDING):
            return 0
        return self.json.size("sliding_window", most=MAX_CONTEXT)

    def is_recurrent(self, index: int, usually: bool) -> bool:
        return self._is_of_type(index, usually, "linear_attention", "mamba", "conv")

    def _is_of_type(self, index: int, usually: bool, *names: str) -> bool:
        """All others must have full attention."""
        if self.json.get("layer_types") is None:
            return usually
        kind = self.json.items("layer_types", str, self.layers)[index]
        if kind not in (_FULL, "attention", *names):
            raise UnsupportedError(f"config.json: {kind!r} among the layer_types is not supported")
        return kind in names

    def rope(self, *, partial: bool = False) -> Rope:
        """Old configs hold its parameters flat, and new ones may have them for each type of layer."""
        config = self.json
        flat = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        rope = config.within("rope_parameters", flat)
        if rope.get(_FULL) or rope.get(_SLIDING):
            rope = config.within("rope_scaling", rope.within(_FULL, flat).values)
        elif config.get("rope_scaling"):
            rope = config.within("rope_scaling", flat)
        if original := config.get("original_max_position_embeddings"):
            rope = Metadata({**rope.values, "original_max_position_embeddings": original}, rope.where)
        max_context = config.size("max_position_embeddings", most=MAX_CONTEXT)
        return Rope(*_rotary(rope, self.head_dim, max_context, partial), rope)

    def window_rotary(self, theta: float, head_dim: int) -> Rotary:
        usual = {"rope_theta": self.json.get("rope_local_base_freq", theta)}
        rope = self.json.within("rope_parameters").within(_SLIDING, usual)
        return _rotary(rope, head_dim, self.rope().max_context, partial=False)[0]

    def ignore(self, *starts: str) -> None:
        """As in transformers, a key that nothing reads does nothing."""


def _rotary(rope: Metadata, head_dim: int, max_context: int, partial: bool) -> tuple[Rotary, int]:
    """Also the longest context in which it holds."""
    kind, theta = rope.get("rope_type", rope.get("type", "default")), rope.positive("rope_theta", 10000)
    if kind == "proportional":  # the slowest pairs stand still
        turning = int(rope.positive("partial_rotary_factor", 1) * head_dim // 2)
        frequencies = Rotary.of(theta, head_dim).slowed(rope.positive("factor", 1)).frequencies
        return Rotary(tuple(pace * (pair < turning) for pair, pace in enumerate(frequencies))), max_context
    if not partial:
        require(rope, "partial_rotary_factor", 1)
    width = int(head_dim * rope.positive("partial_rotary_factor", 1))
    if not 0 < width <= head_dim or (width < head_dim and width % 2):
        rope.refuse("partial_rotary_factor", "a share of a head that is an even number of values")
    rotary = Rotary.of(theta, width)
    match kind:
        case "default":
            return rotary, max_context
        case "linear":
            return rotary.slowed(rope.positive("factor")), max_context
        case "llama3":
            turns = np.multiply(rotary.frequencies, rope.positive("original_max_position_embeddings") / (2 * math.pi))
            kept = np.interp(turns, [rope.positive("low_freq_factor"), rope.positive("high_freq_factor")], [0, 1])
            return rotary.slowed(1 / (kept + (1 - kept) / rope.positive("factor"))), max_context
        case "yarn":
            original = rope.size("original_max_position_embeddings", max_context, MAX_CONTEXT)
            stretch = rope.positive("factor", max_context / original)
            gain = yarn_gain(stretch)
            if rope.get("mscale") and rope.get("mscale_all_dim"):
                gain = yarn_gain(stretch, rope.positive("mscale")) / yarn_gain(stretch, rope.positive("mscale_all_dim"))
            slowing = yarn_factors(rope, theta, width, stretch, original)
            reach = yarn_context(max_context, original, stretch)
            return rotary.slowed(slowing, rope.positive("attention_factor", gain)), reach
        case "longrope" | "su":
            original = rope.size("original_max_position_embeddings", most=MAX_CONTEXT, least=2)
            stretch = max(1, rope.positive("factor", max_context / original))
            gain = rope.positive("attention_factor", math.sqrt(1 + math.log(stretch, original)))
            short, long = (rope.items(f"{kind}_factor", int | float, width // 2) for kind in ("short", "long"))
            return rotary.slowed(1, gain).in_two_paces(short, long, original), max_context
        case other:
            raise UnsupportedError(f"config.json: the rope_type {other!r} is not supported")
