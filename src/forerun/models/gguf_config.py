"""A model's shape, from the header of its GGUF file."""

import re
import reprlib
from typing import Any

from forerun.checkpoint.metadata import MAX_CONTEXT, Metadata
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError, UnsupportedError
from forerun.models.config import ModelConfig
from forerun.models.family import Family
from forerun.models.registry import BY_GGUF_ARCHITECTURE
from forerun.models.rotary import Rotary, yarn_context, yarn_factors, yarn_gain
from forerun.models.settings import Rope, Settings

_PATTERN, _RECURRENT = "attention.sliding_window_pattern", "attention.recurrent_layers"
_ORIGINAL = "rope.scaling.original_context_length"
# Keys that cannot change the arithmetic of a text. Any other must be read by the family, unless it is zero.
_HARMLESS = re.compile(
    r"(vision|audio|image|video|mm|split|classifier)[._].*|.*_token_(id|ids|index)|spatial_merge_size|n_deepstack_layers"
    r"|vocab_size|(expert_)?feed_forward_length|expert_used_count|tensor_data_layout|pooling_type|attention\.layer_norm_epsilon"
    r"|rope\.dimension_sections"  # for an image's rows and columns: in a text, all count the same position
    r"|rope\.scaling\.(finetuned|original_context_length|yarn_(attn_factor|beta_fast|beta_slow|truncate))"
)
_HARMLESS_AS_ONE = ("expert_group_count", "expert_group_used_count", "rope.scaling.yarn_ext_factor")
_PLACEHOLDER = re.compile(r"<\W*(image|audio|video)\w*\W*>")


def check_is_model(header: Metadata) -> None:
    name = header.text("general.architecture")
    if header.get("general.type") == "adapter":
        raise ModelError(
            f"{header.where}general.type says that it is an adapter, which runs only on its model; give it with --lora"
        )
    if name in ("dflash", "eagle3", "gemma4-assistant"):
        raise ModelError(f"{header.where}it is a drafter, and runs only beside its model; give it with --heads")
    if header.get("general.type", "model") != "model":
        header.refuse("general.type", "'model'")


def gguf_config(header: Metadata, tensors: Tensors) -> ModelConfig:
    if (name := header.text("general.architecture")) not in BY_GGUF_ARCHITECTURE:
        known = ", ".join(BY_GGUF_ARCHITECTURE)
        raise UnsupportedError(f"{header.where}the architecture {reprlib.repr(name)} is not supported; {known} are")
    family = BY_GGUF_ARCHITECTURE[name]
    embedding = tensors.by_name.get("token_embd.weight")
    if not embedding:
        raise ModelError("the weights lack the tensor token_embd.weight")
    settings = header.under(f"{name}.")
    vocab_size = Metadata({"vocab_size": embedding.shape[0]}, settings.where).size("vocab_size")
    if not all(map(_PLACEHOLDER.fullmatch, header.items("tokenizer.ggml.tokens", str)[vocab_size:])):
        header.refuse("tokenizer.ggml.tokens", f"at most {vocab_size}, as the embedding has no more rows")
    return layers_from_gguf(family, settings, tensors, vocab_size)


def layers_from_gguf(
    family: Family, stated: Metadata, tensors: Tensors, vocab_size: int, read_elsewhere: tuple[str, ...] = ()
) -> ModelConfig:
    """`stated` are the keys of the file's architecture."""
    settings = _GgufSettings(
        Metadata({**family.gguf_defaults, **stated.values}, stated.where), tensors, has_mtp=family.mtp
    )
    settings.ignore(*read_elsewhere)
    config = family.config(
        settings,
        vocab_size=vocab_size,
        epsilon=settings.gguf.positive("attention.layer_norm_rms_epsilon"),
        tied_head="output.weight" not in tensors.by_name,
        mtp_layers=stated.size("block_count") - settings.layers,
    )
    settings.check_all_read()
    return config


class _NotingReads(dict[str, Any]):
    def __init__(self, stated: Metadata) -> None:
        super().__init__(stated.values)
        self.unread = set(self)

    def get(self, key: str, default: Any = None, /) -> Any:
        self.unread.discard(key)
        return super().get(key, default)


class _GgufSettings(Settings):
    is_gguf = True

    def __init__(self, stated: Metadata, tensors: Tensors, *, has_mtp: bool) -> None:
        self._values, self._tensors, self.tensors = _NotingReads(stated), tensors, tensors.by_name
        super().__init__(header := Metadata(self._values, stated.where))
        if has_mtp:
            self.layers -= header.size("nextn_predict_layers", 0, self.layers - 1, least=0)
        if not header.get("attention.causal", True):
            header.refuse("attention.causal", "true")
        header.size("attention.value_length", self.head_dim, most=self.head_dim, least=self.head_dim)
        self.ignore(*(key for key in _HARMLESS_AS_ONE if stated.get(key) == 1))
        self._ropes: dict[bool, Rope] = {}

    def check_all_read(self) -> None:
        for key in sorted(self._values.unread):
            if self._values[key] and not _HARMLESS.fullmatch(key):
                raise UnsupportedError(f"{self.gguf.where}{key} is not supported")

    def ignore(self, *starts: str) -> None:
        self._values.unread -= {key for key in self._values if key.startswith(starts)}

    def window(self, index: int, slides: bool) -> int:
        header = self.gguf
        if isinstance(header.get(_PATTERN), list):
            slides = header.items(_PATTERN, int, self.layers)[index]
        elif header.get(_PATTERN) is not None:
            slides = not (period := header.size(_PATTERN, least=0)) or (index + 1) % period > 0
        return header.size("attention.sliding_window", 0, MAX_CONTEXT, least=0) if slides else 0

    def is_recurrent(self, index: int, usually: bool) -> bool:
        if self.gguf.get(_RECURRENT) is not None:
            return bool(self.gguf.items(_RECURRENT, int, self._blocks)[index])
        if isinstance(self.gguf.get("attention.head_count_kv"), list):
            return not self.size_at(index, "", "attention.head_count_kv", least=0)
        return usually

    def window_rotary(self, theta: float, head_dim: int) -> Rotary:
        for key in "attention.value_length_swa", "rope.dimension_count_swa":
            self.gguf.size(key, head_dim, most=head_dim, least=head_dim)
        return Rotary.of(self.gguf.positive("rope.freq_base_swa", theta), head_dim)

    def rope(self, *, partial: bool = False) -> Rope:
        if partial not in self._ropes:  # its factors are read from the file, which may still be on the hub
            self._ropes[partial] = Rope(*_rotary(self.gguf, self._tensors, self.head_dim, partial), self.gguf)
        return self._ropes[partial]


def _rotary(header: Metadata, tensors: Tensors, head_dim: int, partial: bool) -> tuple[Rotary, int]:
    """Also the longest context in which it holds."""
    if (kind := header.get("rope.scaling.type")) not in (None, "none", "linear", "yarn", "longrope"):
        header.refuse("rope.scaling.type", "none, linear, yarn or longrope")
    width = header.size("rope.dimension_count", head_dim, head_dim, least=2 if partial else head_dim)
    if width % 2:
        header.refuse("rope.dimension_count", "even")
    factors = [key for key in ("rope.scaling.factor", "rope.scale_linear") if header.get(key)]
    stretch = header.positive(factors[0]) if factors and kind != "none" else 1
    theta, gain = header.positive("rope.freq_base", 10000), header.positive("rope.scaling.attn_factor", 1)
    max_context = header.size("context_length", most=MAX_CONTEXT)
    rotary = Rotary.of(theta, width).slowed(stretch, gain)
    if kind == "yarn":
        yarn, original = header.under("rope.scaling.yarn_"), header.size(_ORIGINAL, max_context, MAX_CONTEXT)
        # The converter writes here either a config's attention_factor, which is the gain, or its attn_factor, which
        # multiplies the usual gain. Only the second is known to be 1 or less.
        stated = yarn.positive("attn_factor", 1)
        gain *= stated * (yarn_gain(stretch) if stated <= 1 else 1)
        if header.get("rope.scaling.yarn_log_multiplier"):  # a config's mscale_all_dim
            gain /= yarn_gain(stretch, yarn.positive("log_multiplier"))
        rotary = Rotary.of(theta, width).slowed(yarn_factors(yarn, theta, width, stretch, original), gain)
        max_context = yarn_context(max_context, original, stretch)
    if "rope_freqs.weight" in tensors.by_name:  # the rope_type llama3, as factors
        return rotary.slowed(tensors.vector("rope_freqs.weight", width // 2)), max_context
    if "rope_factors_short.weight" in tensors.by_name:
        short, long = (tensors.vector(f"rope_factors_{pace}.weight", width // 2) for pace in ("short", "long"))
        return rotary.in_two_paces(short, long, header.size(_ORIGINAL, most=MAX_CONTEXT)), max_context
    return rotary, max_context
