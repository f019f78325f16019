"""Which of a checkpoint's tensors make up each part of the native model, and in which format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from forerun._native import Format
from forerun.backends.native.parts import EACH, Part, Vector
from forerun.checkpoint.tensors import FLOATS, Tensors
from forerun.errors import InputError, ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.config import DELTA, DeltaNet, Experts, ModelConfig
from forerun.models.naming import DOWN_NORM, EXPERTS, MTP, OUT_NORM, ROUTER, SHARED_EXPERT, SHARED_LOGIT

_MIXER_NORM, _MLP_NORM = "input_layernorm", "post_attention_layernorm"

Parts = dict[str, Part | Vector]


def plan_part(tensors: Tensors, name: str, outputs: int, inputs: int, quant: str, norm: str | None = None) -> Part:
    """Checks the tensor's shape and type. Names are given without their ending, ".weight"."""
    stored = tensors.dtype(f"{name}.weight", (outputs, inputs))
    if quant != "none" and stored not in FLOATS:
        raise InputError(f"the weights are already quantised ({stored}) and are not rounded again; give no quant")
    kind = quant if quant != "none" else "q4" if stored == "Q4_0" else stored.lower()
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

    def matrix(self, name: str, outputs: dict[str, int], inputs: int, norm: str | None = None) -> Parts:
        """One part, and numbered ones after it wherever the format changes."""
        first, *others = _joined([self._piece(self.within + one, rows, inputs) for one, rows in outputs.items()])
        first = replace(
            first,
            norm=norm and f"{self.within}{norm}.weight",
            in_turn=name.endswith("gate_up") and not others,
            balanced=self.quant != "none" and bool(norm),
        )
        return {name: first, **{f"{name}.{number}": other for number, other in enumerate(others, 1)}}

    def _piece(self, name: str, rows: int, inputs: int) -> Part:
        if self.config.experts and EACH in name:
            return _plan_experts(self.tensors, name, rows, inputs, self.quant, self.config.experts.count)
        return plan_part(self.tensors, name, rows, inputs, self.quant)

    def vectors(self, **sources: tuple[str, int]) -> Parts:
        return {name: Vector({self.within + tensor: size}) for name, (tensor, size) in sources.items()}

    def attention(self) -> Parts:
        config = self.config
        parts = self.matrix("qkv", config.qkv_rows, config.hidden, _MIXER_NORM)
        parts |= self.matrix("out", {"self_attn.o_proj": config.hidden}, config.heads * config.head_dim)
        if config.family.qkv_bias:
            parts["qkv_bias"] = Vector({f"{self.within}{name}.bias": rows for name, rows in config.qkv_rows.items()})
        if config.family.qk_norm:
            parts |= self.vectors(
                query_norm=("self_attn.q_norm.weight", config.head_dim),
                key_norm=("self_attn.k_norm.weight", config.head_dim),
            )
        return parts

    def delta_net(self, delta: DeltaNet) -> Parts:
        parts = self.matrix("qkv", delta.rows, self.config.hidden, _MIXER_NORM)
        parts |= self.matrix("out", {f"{DELTA}.out_proj": self.config.hidden}, delta.values)
        return parts | self.vectors(
            convolution=(f"{DELTA}.conv1d.weight", delta.taps * delta.channels),
            rates=(f"{DELTA}.rates.weight", delta.value_heads),
            step_bias=(f"{DELTA}.dt.bias", delta.value_heads),
            head_norm=(f"{DELTA}.norm.weight", delta.value_dim),
        )

    def mlp(self, tensor: str, width: int, prefix: str = "") -> Parts:
        hidden, gate_up = self.config.hidden, {f"{tensor}.gate_proj": width, f"{tensor}.up_proj": width}
        parts = self.matrix(f"{prefix}gate_up", gate_up, hidden, _MLP_NORM)
        return parts | self.matrix(f"{prefix}down", {f"{tensor}.down_proj": hidden}, width)

    def experts(self, experts: Experts) -> Parts:
        exact = replace(self, quant="none")  # a router is never rounded: that would change which experts run
        parts = exact.matrix("router", {ROUTER: experts.count}, self.config.hidden, _MLP_NORM)
        if self.config.family.shared_expert:
            parts |= exact.matrix("shared_logit", {SHARED_LOGIT: 1}, self.config.hidden)
            parts |= self.mlp(SHARED_EXPERT, self.config.intermediate, "shared_")
        return parts | self.mlp(f"{EXPERTS}.{EACH}", experts.width)

    def layer(self, number: int) -> Parts:
        config, delta, experts = self.config, self.config.delta, self.config.experts
        parts = self.delta_net(delta) if delta and number in delta.layers else self.attention()
        parts |= self.experts(experts) if experts and number in experts.layers else self.mlp("mlp", config.intermediate)
        if config.family.output_norms:
            parts |= self.vectors(
                out_norm=(f"{OUT_NORM}.weight", config.hidden), down_norm=(f"{DOWN_NORM}.weight", config.hidden)
            )
        return parts


def plan_layers(config: ModelConfig, tensors: Tensors, prefix: str, quant: str) -> Parts:
    return {
        f"{layer}.{name}": part
        for layer in range(config.layers)
        for name, part in _LayerPlan(config, tensors, f"{prefix}.{layer}.", quant).layer(layer).items()
    }


def plan_mtp(config: ModelConfig, tensors: Tensors, quant: str) -> Parts:
    plan, hidden = _LayerPlan(config, tensors, "model.layers.0.", quant), config.hidden
    norms = {"embedding_norm": "enorm", "state_norm": "hnorm"}
    if f"{plan.within}{MTP}.shared_head_norm.weight" in tensors.by_name:
        norms["final_norm"] = "shared_head_norm"
    return (
        plan.vectors(**{name: (f"{MTP}.{tensor}.weight", hidden) for name, tensor in norms.items()})
        | plan.matrix("join", {f"{MTP}.eh_proj": hidden}, 2 * hidden)
        | plan_layers(config, tensors, "model.layers", quant)
    )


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

    def outer(name: str, norm: str | None = None) -> Part:
        # The embedding and the head stay at 8 bits: their errors go straight into the logits.
        return plan_part(tensors, name, config.vocab_size, config.hidden, "q8" if quant == "q4" else quant, norm)

    parts: Parts = {} if config.tied_head else {"embedding": outer("model.embed_tokens")}
    parts |= plan_layers(config, tensors, "model.layers", quant)
    parts["head"] = outer(checkpoint.head_name, "model.norm")
    # Safetensors also hold what is no part of the text model, such as a vision tower.
    tensors.check_all_used(tensors_in(parts), "" if checkpoint.files.gguf else "model.layers.")
    return parts
