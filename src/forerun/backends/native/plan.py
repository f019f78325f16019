"""Which of a checkpoint's tensors make up each part of the native model, and in which format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from forerun._native import Format
from forerun.backends.native.parts import EACH, Part, Vector
from forerun.checkpoint.tensors import FLOATS, QUANTISED, WIDENED, Tensors
from forerun.errors import InputError, ModelError
from forerun.models import naming
from forerun.models.checkpoint import HEAD, Checkpoint
from forerun.models.config import ModelConfig
from forerun.models.layers import RECURRENT, Attention, DeltaNet, Experts, Layer, Mamba, Mlp, ShortConvolution
from forerun.models.naming import CHOICE_BIAS, DOWN_NORM, EXPERTS, OUT_NORM, ROUTER, SHARED_LOGIT

_MIXER_NORM, _MLP_NORM = "input_layernorm", "post_attention_layernorm"
_OTHER_FORMATS = {"Q4_0": "q4", **dict.fromkeys(WIDENED, "q8")}

Parts = dict[str, Part | Vector]


def plan_part(tensors: Tensors, name: str, outputs: int, inputs: int, quant: str, norm: str | None = None) -> Part:
    """Checks the tensor's shape and type. Names are given without their ending, ".weight". Only floats are rounded."""
    stored = tensors.dtype(f"{name}.weight", (outputs, inputs))
    kind = quant if quant != "none" and stored in FLOATS else _OTHER_FORMATS.get(stored, stored.lower())
    return Part({f"{name}.weight": outputs}, inputs, Format[kind], stored, norm and f"{norm}.weight")


def _plan_experts(tensors: Tensors, name: str, outputs: int, inputs: int, quant: str, experts: int) -> Part:
    each = [plan_part(tensors, name.replace(EACH, str(expert)), outputs, inputs, quant) for expert in range(experts)]
    if len({part.format for part in each}) > 1:
        raise ModelError(f"the experts of one layer must be stored in one type, and those of {name} are not")
    return replace(each[0], sources={f"{name}.weight": outputs}, experts=experts)


def _joined(parts: list[Part]) -> list[Part]:
    """Neighbours of one format become one matrix."""
    groups = [list(group) for _, group in groupby(parts, lambda part: part.format)]
    return [
        replace(group[0], sources={name: rows for part in group for name, rows in part.sources.items()})
        for group in groups
    ]


@dataclass(frozen=True)
class _LayerPlan:
    config: ModelConfig
    tensors: Tensors
    within: str  # what the names of the layer's tensors start with
    quant: str
    joined: bool = False  # its attention reads two rows side by side, which are normed beforehand
    balanced: tuple[str, ...] = ("qkv", "gate_up")  # the matrices whose norm nothing else reads

    def matrix(self, name: str, outputs: dict[str, int], inputs: int, norm: str | None = None) -> Parts:
        """One part, and numbered ones after it wherever the format changes."""
        first, *others = _joined([self._piece(self.within + one, rows, inputs) for one, rows in outputs.items()])
        first = replace(
            first,
            norm=norm and f"{self.within}{norm}.weight",
            in_turn=name.endswith("gate_up") and not others,
            balanced=self.quant != "none"
            and name.endswith(self.balanced)
            and bool(norm)
            and first.stored in FLOATS
            and not others,
        )
        return {name: first, **{f"{name}.{number}": other for number, other in enumerate(others, 1)}}

    def _piece(self, name: str, rows: int, inputs: int) -> Part:
        if self.config.experts and EACH in name:
            return _plan_experts(self.tensors, name, rows, inputs, self.quant, self.config.experts.count)
        return plan_part(self.tensors, name, rows, inputs, self.quant)

    def vectors(self, **sources: tuple[str, int]) -> Parts:
        return {name: Vector({self.within + tensor: size}) for name, (tensor, size) in sources.items()}

    def attention(self, attention: Attention) -> Parts:
        hidden, rows, head_dim = self.config.hidden, attention.rows, attention.head_dim
        parts = self.matrix("qkv", rows, *((2 * hidden, None) if self.joined else (hidden, _MIXER_NORM)))
        parts |= self.matrix("out", {"self_attn.o_proj": hidden}, attention.heads * head_dim)
        if attention.qkv_bias:
            parts["qkv_bias"] = Vector({f"{self.within}{name}.bias": count for name, count in rows.items()})
        if attention.out_bias:
            parts |= self.vectors(out_bias=("self_attn.o_proj.bias", hidden))
        if attention.sinks:
            parts |= self.vectors(sinks=("self_attn.sinks.weight", attention.heads))
        if attention.qk_norm:
            parts |= self.vectors(query_norm=("self_attn.q_norm.weight", head_dim))
        if attention.qk_norm and "k" in attention.projections:
            parts |= self.vectors(key_norm=("self_attn.k_norm.weight", head_dim))
        return parts

    def recurrence(self, mixer: DeltaNet | Mamba | ShortConvolution) -> Parts:
        parts = self.matrix("qkv", mixer.rows, self.config.hidden, _MIXER_NORM)
        parts |= self.matrix("out", {f"{RECURRENT}.out_proj": self.config.hidden}, mixer.values)
        vectors = {"convolution": ("conv1d.weight", mixer.taps * mixer.channels)}
        if mixer.convolution_bias:
            vectors["convolution_bias"] = "conv1d.bias", mixer.channels
        if not isinstance(mixer, ShortConvolution):
            vectors |= {"rates": ("rates.weight", mixer.value_heads), "step_bias": ("dt.bias", mixer.value_heads)}
            vectors["head_norm"] = "norm.weight", mixer.values if isinstance(mixer, Mamba) else mixer.value_dim
        if isinstance(mixer, Mamba):
            vectors["skips"] = "D.weight", mixer.value_heads
        return parts | self.vectors(**{name: (f"{RECURRENT}.{own}", size) for name, (own, size) in vectors.items()})

    def mlp(self, width: int, tensor: str = "mlp", prefix: str = "", norm: str = _MLP_NORM) -> Parts:
        hidden, gate_up = self.config.hidden, {f"{tensor}.gate_proj": width, f"{tensor}.up_proj": width}
        parts = self.matrix(f"{prefix}gate_up", gate_up, hidden, norm)
        return parts | self.matrix(f"{prefix}down", {f"{tensor}.down_proj": hidden}, width)

    def experts(self, experts: Experts) -> Parts:
        hidden, count = self.config.hidden, experts.count
        exact = replace(self, quant="none")  # a router is never rounded: that would change which experts run
        norms = ("router.scale", "pre_feedforward_layernorm_2") if experts.own_norms else (_MLP_NORM, _MLP_NORM)
        parts = exact.matrix("router", {ROUTER: count}, hidden, norms[0])
        if experts.gated_shared:
            parts |= exact.matrix("shared_logit", {SHARED_LOGIT: 1}, hidden)
        if experts.shared:
            parts |= self.mlp(experts.shared.width, prefix="shared_")
        if experts.own_norms:
            parts |= self.vectors(
                shared_norm=("post_feedforward_layernorm_1.weight", hidden),
                experts_norm=("post_feedforward_layernorm_2.weight", hidden),
                expert_scales=("router.per_expert_scale.weight", count),
            )
        if experts.choice_bias:
            parts |= self.vectors(router_bias=(f"{CHOICE_BIAS}.bias", count))
        if experts.biases:
            parts |= self.vectors(
                router_bias=(f"{ROUTER}.bias", count),
                gate_bias=(f"{EXPERTS}.gate_proj.bias", count * experts.width),
                up_bias=(f"{EXPERTS}.up_proj.bias", count * experts.width),
                down_bias=(f"{EXPERTS}.down_proj.bias", count * hidden),
            )
        return parts | self.mlp(experts.width, f"{EXPERTS}.{EACH}", norm=norms[1])

    def intake(self) -> Parts:
        hidden, width = self.config.hidden, self.config.layer_embedding
        parts = self.matrix("intake_gate", {"per_layer_input_gate": width}, hidden)
        parts |= self.matrix("intake", {"per_layer_projection": hidden}, width)
        return parts | self.vectors(intake_norm=("post_per_layer_input_norm.weight", hidden))

    def layer(self, layer: Layer) -> Parts:
        config, mixer, mlp = self.config, layer.mixer, layer.feed_forward
        parts = self.attention(mixer) if isinstance(mixer, Attention) else self.recurrence(mixer)
        parts |= self.mlp(mlp.width) if isinstance(mlp, Mlp) else self.experts(mlp)
        if config.layer_embedding:
            parts |= self.intake()
        if layer.scaled and f"{self.within}layer_scalar.weight" in self.tensors.by_name:
            parts |= self.vectors(scale=("layer_scalar.weight", 1))
        if layer.output_norms:
            parts |= self.vectors(
                out_norm=(f"{OUT_NORM}.weight", config.hidden), down_norm=(f"{DOWN_NORM}.weight", config.hidden)
            )
        return parts


def plan_layers(config: ModelConfig, tensors: Tensors, prefix: str, quant: str, **options: Any) -> Parts:
    """The options are those of a _LayerPlan."""
    return {
        f"{index}.{name}": part
        for index, layer in enumerate(config.layers)
        for name, part in _LayerPlan(config, tensors, f"{prefix}.{index}.", quant, **options).layer(layer).items()
    }


def tensors_in(parts: Mapping[str, Part | Vector]) -> set[str]:
    names: set[str] = set()
    for part in parts.values():
        if isinstance(part, Part):
            names.update(*part.each_sources(), [part.norm] if part.norm else [])
        else:
            names.update(part.sources)
    return names


def plan_parts(checkpoint: Checkpoint, quant: str) -> Parts:
    """The model's parts, in the order that a pass reads them."""
    config, tensors = checkpoint.config, checkpoint.tensors
    for name, tensor in tensors.by_name.items() if quant != "none" else ():
        as_released = tensor.dtype == "MXFP4" and EXPERTS in name  # beside floats
        if tensor.dtype in QUANTISED and not as_released:
            raise InputError(
                f"the weights are already quantised ({tensor.dtype}) and are not rounded again; give no quant"
            )

    ends = plan_ends(checkpoint, quant)
    parts: Parts = {name: part for name, part in ends.items() if name != "head"}
    if width := len(config.layers) * config.layer_embedding:
        parts["layer_embedding"] = _outer(tensors, naming.LAYER_EMBEDDING, config.vocab_size, width, quant)
        parts["layer_projection"] = _outer(tensors, naming.LAYER_PROJECTION, width, config.hidden, quant)
        parts["layer_projection_norm"] = Vector({f"{naming.LAYER_PROJECTION_NORM}.weight": config.layer_embedding})
    parts |= plan_layers(config, tensors, "model.layers", quant) | {"head": ends["head"]}
    tensors.check_all_used({HEAD, *tensors_in(parts)})  # a tied head may be stored twice
    return parts


def plan_ends(checkpoint: Checkpoint, quant: str) -> Parts:
    """The embedding and the head, which drafters borrow."""
    tensors, shape = checkpoint.tensors, (checkpoint.config.vocab_size, checkpoint.config.hidden)
    parts: Parts = {} if checkpoint.tied_head else {"embedding": _outer(tensors, "model.embed_tokens", *shape, quant)}
    return parts | {"head": _outer(tensors, checkpoint.head_name, *shape, quant, "model.norm")}


def _outer(tensors: Tensors, name: str, outputs: int, inputs: int, quant: str, norm: str | None = None) -> Part:
    """It stays at 8 bits: its errors go straight into the logits."""
    return plan_part(tensors, name, outputs, inputs, "q8" if quant == "q4" else quant, norm)
