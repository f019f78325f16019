"""DFlash, DSpark and DFlash2: in the layouts of their authors and of `speculators`, or as a GGUF file."""

from dataclasses import replace
from typing import Any

import numpy as np

from forerun.checkpoint import views
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.metadata import MAX_CONTEXT, MAX_LAYERS, Metadata
from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import ModelIdentity
from forerun.heads.block import CONVOLUTIONS, MAX_SLOTS, BlockSpec, BlockWeights
from forerun.heads.published.base import SPECULATORS_LAYER, PublishedDrafter
from forerun.models import gemma3, gemma4, qwen3
from forerun.models.config import ModelConfig
from forerun.models.family import Family, Layout
from forerun.models.gguf_config import layers_from_gguf
from forerun.models.json_config import parse_config, with_yarn_gain
from forerun.models.layers import MAX_TAPS, Layer
from forerun.models.settings import Settings

_TITLES = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}
_NAMES = {
    "hidden_norm.": "context_norm.",
    "markov_head.markov_w1.": "previous.",
    "markov_head.markov_w2.": "next.",
    "candidate_selector.predecessor_codebook.": "previous.",
    "candidate_selector.successor_codebook.": "next.",
    "candidate_selector.hidden_projection.": "selector.",
    # The blend learns how far to trust the drafter, so its own confidence is left out. So is what only training reads.
    **dict.fromkeys(("confidence_head.", "confidence_proj.", "conf_proj.", "verifier_norm.", "verifier_lm_head.")),
}
_GGUF_NAMES = {
    **gemma4.FAMILY.gguf.names,
    "enc.output_norm": "context_norm",
    "attn_sinks": "self_attn.sinks",
    **dict.fromkeys(("markov_w1", "selector_predecessor"), "previous"),
    **dict.fromkeys(("markov_w2", "selector_successor"), "next"),
    "selector_hidden": "selector",
    **{
        f"{theirs}_conv_base": f"{ours}.base_kernel" for theirs, ours in zip(("attn", "ffn"), CONVOLUTIONS, strict=True)
    },
    **{
        f"{theirs}_conv_proj": f"{ours}.kernel_projection"
        for theirs, ours in zip(("attn", "ffn"), CONVOLUTIONS, strict=True)
    },
}
_GGUF_KEYS = (
    *("block_size", "target_layers", "sample_from_anchor", "has_confidence_head", "hidden_activation"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    *("embedding_scale", "logit_scale"),
)
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu_pytorch_tanh", "gelu_pytorch_tanh": "gelu_pytorch_tanh"}
_SLIDING, _CAP = "sliding_attention", "final_logit_softcapping"


class BlockFiles(PublishedDrafter):
    def __init__(self, files: ModelFiles, settings: Metadata) -> None:
        nested = {key: value for key, value in settings.within("dflash_config").values.items() if value is not None}
        flat = {**settings.values, **settings.within(SPECULATORS_LAYER).values, **nested}
        super().__init__(files, Metadata(flat, settings.where))
        self._config = self._gguf_layers() if files.gguf else self._json_layers()
        self._tensors = self.named(self._config).renamed(_NAMES)
        has = self._tensors.by_name
        self.architecture = (
            "dflash2" if "selector.weight" in has else "dspark" if "previous.weight" in has else "dflash"
        )
        if self.settings.get("markov_head_type", "vanilla") != "vanilla" and self.architecture == "dspark":
            self.settings.refuse("markov_head_type", "'vanilla'")
        if self.settings.get("attention_value_scale", 1) != 1:
            self.settings.refuse("attention_value_scale", "1")
        if not files.gguf and files.has("mask_embedding.pt"):
            raise self.refusal("keeps its mask token in a pickle, which could run code; give it as a GGUF file")

    def weights_for(self, model: ModelIdentity) -> BlockWeights:
        own, target, settings, tensors = self._config, model.config, self.settings, self._tensors
        self.check_sizes(model, own.hidden, own.vocab_size)
        taps, reads_last = self.taps(model, self._inputs())
        listed = self.listed_tokens(model, tensors)
        root_predicts = bool(settings.get("sample_from_anchor", self._is_anchor_first()))
        embedding_scale = own.hidden**0.5 if target.family in (gemma3.FAMILY, gemma4.FAMILY) else 1
        keys = ("embedding_scale", "logit_scale") if self.files.gguf else ("input_embedding_scale", "output_multiplier")
        spec = BlockSpec(
            name=f"{_TITLES[self.architecture]} drafter",
            block=replace(
                own,
                max_context=target.max_context + MAX_SLOTS,
                embedding_scale=settings.positive(keys[0], embedding_scale),
                logit_scale=settings.positive(keys[1], 1),
            ),
            taps=taps,
            reads_last_state=reads_last,
            slots=settings.size("block_size", 16, MAX_SLOTS, least=2) - (not root_predicts),
            root_predicts=root_predicts,
            mask_token=self._mask_token(min(own.vocab_size, target.vocab_size)),
            causal=self._causal(),
            rank=table.shape[-1] if (table := tensors.by_name.get("previous.weight")) and table.shape else 0,
            candidates=settings.size("selector_top_k", most=1024) if self.architecture == "dflash2" else 0,
            **self._convolution(),
        )
        by_name = {name: self._as_run(name, tensors) for name in tensors.by_name if name != "d2t.weight"}
        return BlockWeights(spec, Tensors(tensors.files, by_name), listed, self.stored_as)

    def _has(self, *parts: str) -> bool:
        return any(part in name for name in self.stored.by_name for part in parts)

    def _optional_parts(self) -> dict[str, Any]:
        """Of its attention, as its tensors show them."""
        return {
            "qkv_bias": self._has("q_proj.bias", "attn_q.bias"),
            "out_bias": self._has("o_proj.bias", "attn_output.bias"),
            "sinks": self._has("sink"),
        }

    def _qwen_family(self, **changes: Any) -> Family:
        """Qwen3's layers, with the options that drafters add to them."""
        parts, is_gguf = self._optional_parts(), self.files.is_gguf
        if is_gguf and not self._has("blk.0.attn_v.weight"):  # from Gemma 4's layers
            parts |= {"projections": "qk", "value_norm": True}
        output_norms = self._has("blk.0.post_ffw_norm.weight")

        def layer(settings: Settings, index: int) -> Layer:
            attention = settings.attention(
                index,
                qk_norm=True,
                window=settings.window(index, True),
                rotary=settings.rope(partial=True).rotary,
                scale=settings.factor("", "attention.scale", settings.head_dim**-0.5),
                **parts,
            )
            return Layer(attention, settings.mlp(index), output_norms, scaled=is_gguf)

        return replace(
            qwen3.FAMILY,
            layer=layer,
            whole=lambda settings: {"logit_cap": settings.factor(_CAP, _CAP, 0)} | changes,
            defaults=_qwen_defaults(self.settings),
            safetensors=Layout(names={"self_attn.attention_sink_bias": "self_attn.sinks"}),
            gguf=Layout(names=_GGUF_NAMES),
        )

    def _json_layers(self) -> ModelConfig:
        """They are Qwen3's or Gemma 4's, whichever model they draft for."""
        settings = self.settings
        layers = settings.size("num_hidden_layers", most=MAX_LAYERS)
        kinds = settings.items("layer_types", str, layers) if settings.get("layer_types") else []
        slides = [kind == _SLIDING for kind in kinds] if _SLIDING in kinds else [bool(settings.get("use_swa"))] * layers
        window_key = "swa_window_size" if settings.get("swa_window_size") else "sliding_window"
        window = settings.size(window_key, most=MAX_CONTEXT) if any(slides) else 0
        plain: dict[str, Any] = {"sliding_window": None, "is_causal": None, "num_kv_shared_layers": 0}
        if is_gemma := "Gemma4" in str(settings.get("architectures")):
            plain |= {"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
        elif settings.within("rope_parameters").get(_SLIDING):  # copied from a model with two kinds of layer
            plain["rope_parameters"] = settings.within("rope_parameters").get(_SLIDING)
        if is_gemma:  # whose layers with a window have other heads
            plain["sliding_window"] = window or None
        config = parse_config(
            with_yarn_gain({**settings.values, **plain}), gemma4.FAMILY if is_gemma else self._qwen_family()
        )
        return config.with_attention(lambda index, one: replace(one, window=window * slides[index]))

    def _gguf_layers(self) -> ModelConfig:
        settings = self.settings
        if (activation := settings.text("hidden_activation", "silu")) not in _ACTIVATIONS:
            settings.refuse("hidden_activation", " or ".join(_ACTIVATIONS))
        family = self._qwen_family(activation=_ACTIVATIONS[activation])
        layers = Metadata({**settings.values, "attention.causal": None}, settings.where)
        return layers_from_gguf(family, layers, self.stored, self.gguf_vocab_size, _GGUF_KEYS)

    def _inputs(self) -> list[int]:
        """The layers whose input it reads. Its authors name those whose output it is."""
        for key in "target_layers", "aux_hidden_state_layer_ids":
            if self.settings.get(key):
                return self.settings.items(key, int)
        return [layer + 1 for layer in self.settings.items("target_layer_ids", int)]

    def _is_anchor_first(self) -> bool:
        """For a file that does not say. DSpark's authors train their DFlash so too, under DSpark's name."""
        settings = self.settings
        if settings.get(SPECULATORS_LAYER) or settings.get("aux_hidden_state_layer_ids"):
            return False
        return self.architecture == "dspark" or "DSpark" in str(settings.get("architectures"))

    def _mask_token(self, vocab_size: int) -> int:
        file = self.files.gguf
        settings = file.settings.under("tokenizer.ggml.") if file else self.settings
        return settings.size("mask_token_id", most=vocab_size - 1, least=0)

    def _causal(self) -> tuple[bool, bool]:
        settings = self.settings
        for key in "attention.causal", "is_causal", "causal":
            if (stated := settings.get(key)) is not None:
                return bool(stated), bool(stated)
        if settings.get(SPECULATORS_LAYER):
            return False, not settings.get("sliding_window_non_causal")
        return False, self.files.is_gguf or _SLIDING in settings.get("layer_types", ())

    def _convolution(self) -> dict[str, int]:
        if not self.settings.get("conv_kernel_size"):
            return {}
        groups, rest = divmod(self._config.hidden, self.settings.size("conv_group_size"))
        if rest:
            self.settings.refuse("conv_group_size", "a divisor of the width")
        if self._config.attention.out_bias:
            raise self.refusal("has both convolutions and biases, which is not supported")
        return {"convolution_taps": self.settings.size("conv_kernel_size", most=MAX_TAPS), "convolution_groups": groups}

    def _as_run(self, name: str, tensors: Tensors) -> Any:
        tensor, settings = tensors.by_name[name], self.settings
        if name.endswith("base_kernel.weight"):
            return views.flat(tensor)
        if settings.get("rope_is_neox_style", settings.get("is_neox_style", True)):
            return tensor
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            return views.deinterleaved(tensor, self._config.attention.head_dim)
        if name.endswith(("q_norm.weight", "k_norm.weight", "q_proj.bias", "k_proj.bias")):
            order = np.argsort(np.arange(self._config.attention.head_dim) % 2, kind="stable")
            return views.mapped(tensor, lambda values: values.reshape(-1, len(order))[:, order].ravel())
        return tensor


def _qwen_defaults(settings: Metadata) -> dict[str, Any]:
    """Only Qwen3's own config has a default for the width of a head."""
    return {**qwen3.FAMILY.defaults} | ({} if settings.get("model_type") == "qwen3" else {"head_dim": None})
