"""Which of a checkpoint's tensors make up each part of the native model, and in which format."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

from forerun._native import Format
from forerun.backends.native.parts import EACH, Part, Vector
from forerun.checkpoint.tensors import FLOATS, Tensors
from forerun.errors import InputError, ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.models.config import ModelConfig
from forerun.models.naming import DOWN_NORM, EXPERTS, OUT_NORM, ROUTER

_MLP_NORM = "post_attention_layernorm"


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


def _plan_layer(config: ModelConfig, tensors: Tensors, layer: int, within: str, quant: str) -> dict[str, Part | Vector]:
    hidden, family = config.hidden, config.family
    experts = config.experts if config.experts and layer in config.experts.layers else None
    mlp, inner = (f"{EXPERTS}.{EACH}", experts.width) if experts else ("mlp", config.intermediate)
    matrices = {
        "qkv": (config.qkv_rows, hidden, "input_layernorm"),
        "out": ({"self_attn.o_proj": hidden}, config.heads * config.head_dim, None),
        "gate_up": ({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, _MLP_NORM),
        "down": ({f"{mlp}.down_proj": hidden}, inner, None),
    }

    def plan(name: str, rows: int, inputs: int) -> Part:
        if experts and EACH in name:
            return _plan_experts(tensors, within + name, rows, inputs, quant, experts.count)
        return plan_part(tensors, within + name, rows, inputs, quant)

    parts: dict[str, Part | Vector] = {}
    if experts:  # a router is never rounded: that would change which experts run
        parts["router"] = plan_part(tensors, within + ROUTER, experts.count, hidden, "none", within + _MLP_NORM)
    for name, (outputs, inputs, norm) in matrices.items():
        first, *others = _joined([plan(one, rows, inputs) for one, rows in outputs.items()])
        parts[name] = replace(
            first,
            norm=norm and f"{within}{norm}.weight",
            in_turn=name == "gate_up" and not others,
            balanced=quant != "none" and bool(norm),
        )
        parts |= {f"{name}.{number}": other for number, other in enumerate(others, 1)}
    if family.qkv_bias:
        parts["qkv_bias"] = Vector({f"{within}{name}.bias": rows for name, rows in config.qkv_rows.items()})
    norms = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"} if family.qk_norm else {}
    parts |= {name: Vector({f"{within}{norm}.weight": config.head_dim}) for name, norm in norms.items()}
    norms = {"out_norm": OUT_NORM, "down_norm": DOWN_NORM} if family.output_norms else {}
    return parts | {name: Vector({f"{within}{norm}.weight": hidden}) for name, norm in norms.items()}


def plan_layers(config: ModelConfig, tensors: Tensors, prefix: str, quant: str) -> dict[str, Part | Vector]:
    return {
        f"{layer}.{name}": part
        for layer in range(config.layers)
        for name, part in _plan_layer(config, tensors, layer, f"{prefix}.{layer}.", quant).items()
    }


def tensors_in(parts: Mapping[str, Part | Vector]) -> set[str]:
    names: set[str] = set()
    for part in parts.values():
        if isinstance(part, Part):
            names.update(*part.each_sources(), [part.norm] if part.norm else [])
        else:
            names.update(part.sources)
    return names


def plan_parts(checkpoint: Checkpoint, quant: str) -> dict[str, Part | Vector]:
    """The model's parts, in the order that a pass reads them."""
    config, tensors = checkpoint.config, checkpoint.tensors

    def outer(name: str, norm: str | None = None) -> Part:
        # The embedding and the head stay at 8 bits: their errors go straight into the logits.
        return plan_part(tensors, name, config.vocab_size, config.hidden, "q8" if quant == "q4" else quant, norm)

    parts: dict[str, Part | Vector] = {} if config.tied_head else {"embedding": outer("model.embed_tokens")}
    parts |= plan_layers(config, tensors, "model.layers", quant)
    parts["head"] = outer(checkpoint.head_name, "model.norm")
    # Safetensors also hold what is no part of the text model, such as a vision tower.
    tensors.check_all_used(tensors_in(parts), "" if checkpoint.files.gguf else "model.layers.")
    return parts
