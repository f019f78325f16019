"""Gives tensors from either kind of file the names and row order that most safetensors have. Families add theirs."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from forerun.checkpoint import views
from forerun.checkpoint.tensors import FLOATS, Tensor, Tensors
from forerun.errors import ModelError
from forerun.models.config import ModelConfig
from forerun.models.family import ByName, Layout
from forerun.models.layers import RECURRENT, Attention, DeltaNet, Experts, Layer, Recurrence

# The norms of a layer with `output_norms`.
OUT_NORM, DOWN_NORM = "self_attn.out_layernorm", "post_feedforward_layernorm"
ROUTER, EXPERTS = "mlp.gate", "mlp.experts"  # an expert's number follows the second
SHARED_LOGIT, CHOICE_BIAS = "mlp.shared_expert_gate", "mlp.expert_bias"  # a shared expert itself is a plain "mlp"
LAYER_EMBEDDING, LAYER_PROJECTION = "model.embed_tokens_per_layer", "model.per_layer_model_projection"
LAYER_PROJECTION_NORM = "model.per_layer_projection_norm"
MTP = "nextn"  # in the names of what an MTP layer has beside a decoder layer's tensors
_MTP_FROM_SAFETENSORS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_FROM_GGUF = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": ROUTER,
    **{f"ffn_{part}_exps": f"{EXPERTS}.{part}_proj" for part in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp_shexp": SHARED_LOGIT,
    **{f"ffn_{part}_shexp": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_RECURRENT_FROM_GGUF = {
    "attn_qkv": f"{RECURRENT}.in_proj_qkv",
    "attn_gate": f"{RECURRENT}.in_proj_z",
    "attn_qkv_gate": f"{RECURRENT}.in_proj_qkv_z",
    "ssm_beta": f"{RECURRENT}.in_proj_b",
    "ssm_alpha": f"{RECURRENT}.in_proj_a",
    "ssm_beta_alpha": f"{RECURRENT}.in_proj_b_a",
    "ssm_in": f"{RECURRENT}.in_proj",
    "ssm_d": f"{RECURRENT}.D",
    "ssm_conv1d": f"{RECURRENT}.conv1d",
    "ssm_a": f"{RECURRENT}.rates",
    "ssm_dt": f"{RECURRENT}.dt",
    "ssm_norm": f"{RECURRENT}.norm",
    "ssm_out": f"{RECURRENT}.out_proj",
}
_GGUF_ROTARY = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # read with the config
# Tensors that cannot change the arithmetic of a text. Any other must be read.
BESIDE_IN_GGUF = re.compile(r"(v|a|mm|mtp)\.|model\.(vision|audio)_tower\.")
_BESIDE_IN_SAFETENSORS = re.compile(
    r"(?!model\.|lm_head\.)"  # another module than the text model and its head
    r"|model\.(mtp\.|mm_|\w*(vision|visual|image|video|audio|multi_modal))"
)
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # within one that also sees images
_NAME = re.compile(r"\A(?:(?:blk|model\.layers)\.(\d+)\.)?(.*?)(?:\.(weight|bias))?\Z", re.DOTALL)


def from_safetensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    layout, named = config.family.safetensors, []
    for name, tensor in tensors.by_name.items():
        layer, part, ending = _parsed(_TEXT_MODEL.sub("", name))
        part = _renamed(part, layout)
        if part == f"{RECURRENT}.A_log":
            part, tensor = f"{RECURRENT}.rates", views.mapped(tensor, lambda logarithms: -np.exp(logarithms))
        elif part == f"{RECURRENT}.dt_bias":
            part, ending = f"{RECURRENT}.dt", "bias"
        elif layout.gain_offset and part.endswith("norm") and not part.startswith(RECURRENT):
            tensor = views.mapped(tensor, lambda gains: gains + layout.gain_offset)
        named.append((_name(layer, part, ending), tensor))
    return Tensors(tensors.files, _rearranged(named, config, layout))


def of_text_model(safetensors: Tensors) -> Tensors:
    """Without what lies beside it, such as a vision tower."""
    beside = (name for name in safetensors.by_name if _BESIDE_IN_SAFETENSORS.match(_TEXT_MODEL.sub("", name)))
    return safetensors.without(beside)


def from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    layout, named = config.family.gguf, []
    drafting = {str(len(config.layers) + index) for index in range(config.mtp_layers)}
    for name, tensor in tensors.by_name.items():
        layer, part, ending = _parsed(name)
        if name in _GGUF_ROTARY or layer in drafting or BESIDE_IN_GGUF.match(name):
            continue
        is_recurrent = (spec := layer_of(name, config)) and isinstance(spec.mixer, Recurrence)
        usual = _RECURRENT_FROM_GGUF.get(part) if is_recurrent else None
        named.append((_name(layer, layout.names.get(part) or usual or _FROM_GGUF.get(part, part), ending), tensor))
    return Tensors(tensors.files, _rearranged(named, config, layout))


def mtp_from_safetensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Those of the first MTP layer, named as the only layer of `config.mtp()`."""
    by_name = {}
    for name, tensor in tensors.by_name.items():
        if match := re.fullmatch(r"(?:model\.)?mtp\.(?:layers\.0\.(.*)|(\w+)\.weight)", _TEXT_MODEL.sub("", name)):
            part = match[1] or f"{MTP}.{_MTP_FROM_SAFETENSORS.get(match[2], match[2])}.weight"
            by_name[f"model.layers.0.{part}"] = tensor
    return from_safetensors(Tensors(tensors.files, by_name), config.mtp())


def mtp_from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    layer = f"blk.{len(config.layers)}."
    own = {name.replace(layer, "blk.0."): tensor for name, tensor in tensors.by_name.items() if name.startswith(layer)}
    return from_gguf(Tensors(tensors.files, own), config.mtp())


def _parsed(name: str) -> tuple[str, str, str]:
    """The layer's number if there is one, the part, and the ending. A parameter with no ending counts as a weight."""
    [(layer, part, ending)] = _NAME.findall(name)
    return layer, part, ending or "weight"


def _name(layer: str, part: str, ending: str) -> str:
    return f"{f'model.layers.{layer}.' if layer else ''}{part}.{ending}"


def _renamed(part: str, layout: Layout) -> str:
    expert = re.search(r"(?<=\.)\d+(?=\.)", part)
    name = layout.names.get(part.replace(f".{expert[0]}.", ".*.") if expert else part, part)
    return name.replace("*", expert[0]) if expert else name


def layer_of(name: str, config: ModelConfig) -> Layer | None:
    layer = _parsed(name)[0]
    return config.layers[int(layer)] if 0 < len(layer) < 5 and int(layer) < len(config.layers) else None


def _rearranged(named: Iterable[tuple[str, Tensor]], config: ModelConfig, layout: Layout) -> ByName:
    """Only rows move, so an adapter's second factors can go through this too."""
    by_name, result = ByName(), ByName()
    for name, tensor in named:
        _add(by_name, name, tensor)
    for whole_name, whole in layout.rearranged(by_name, config).items():
        if not (layer := layer_of(whole_name, config)):
            result[whole_name] = whole
            continue
        for fused_name, fused in _unstacked(whole_name, whole, layer).items():
            for piece in _unfused(fused_name, fused, layer).items():
                for name, tensor in _as_read(*piece, layer, layout).items():
                    _add(result, name, tensor)
    return result


def _add(by_name: ByName, name: str, tensor: Tensor) -> None:
    if by_name.setdefault(name, tensor) is not tensor:
        raise ModelError(f"the tensors {by_name[name].name} and {tensor.name} stand for the same weights")


def _unstacked(name: str, stack: Tensor, layer: Layer) -> ByName:
    """Gives each expert matrices of its own."""
    within, _, ending = name.partition(f"{EXPERTS}.")
    if not isinstance(experts := layer.feed_forward, Experts) or not re.fullmatch(r"[a-z_]+_proj\.weight", ending):
        return {name: stack}
    if len(stack.shape) != 3 or stack.shape[0] != experts.count:
        raise ModelError(
            f"the tensor {stack.name} has the shape {stack.shape}, but the config implies {experts.count} matrices"
        )
    matrix, rows = replace(stack, shape=stack.shape[1:]), stack.shape[1]
    return {f"{within}{EXPERTS}.{at}.{ending}": views.rows_from(matrix, at * rows, rows) for at in range(experts.count)}


def _unfused(name: str, tensor: Tensor, layer: Layer) -> ByName:
    """One of the wrong height stays whole, so its pieces are reported as missing."""
    mixer, mlp, fusions = layer.mixer, layer.feed_forward, {}
    if isinstance(mixer, Attention):
        fusions["self_attn.qkv_proj"] = rows = mixer.rows
        rows["self_attn.q_proj"] += rows.pop("self_attn.gate_proj", 0)
    if isinstance(mixer, DeltaNet):
        for parts in ("qkv", "z"), ("b", "a"):
            names = [f"{RECURRENT}.in_proj_{part}" for part in parts]
            fusions[f"{RECURRENT}.in_proj_{'_'.join(parts)}"] = {one: mixer.rows[one] for one in names}
    if isinstance(mlp, Experts) and mlp.shared and EXPERTS not in name:
        mlp = mlp.shared
    fusions["gate_up_proj"] = dict.fromkeys(("gate_proj", "up_proj"), mlp.width)
    for fused, heights in fusions.items():
        if f"{fused}." in name and tensor.shape[:1] == (sum(heights.values()),):
            pieces = views.split(tensor, heights.values())
            return {name.replace(fused, piece): view for piece, view in zip(heights, pieces, strict=True)}
    return {name: tensor}


def _as_read(name: str, tensor: Tensor, layer: Layer, layout: Layout) -> ByName:
    """In the form in which the core reads it."""
    _, part, ending = _parsed(name)
    mixer, is_float = layer.mixer, tensor.dtype in FLOATS
    if part == f"{RECURRENT}.conv1d" and ending == "weight":
        return {name: views.by_columns(tensor)}
    is_vector = part.removeprefix(f"{RECURRENT}.") in ("rates", "D", "norm") or (EXPERTS in part and ending == "bias")
    if is_vector and is_float:
        return {name: views.flat(tensor)}
    if part == SHARED_LOGIT and len(tensor.shape) == 1 and is_float:
        return {name: views.as_row(tensor)}
    if part == CHOICE_BIAS:  # a bias in GGUF, and a bare buffer in safetensors
        return {name.removesuffix(ending) + "bias": tensor}
    if not isinstance(mixer, Attention):
        return {name: tensor}
    if mixer.projections == "q" and part.startswith(("self_attn.k_", "self_attn.v_")):
        return {}  # some files keep the weights of the keys and values in layers that borrow theirs
    if mixer.gated and (part, ending) == ("self_attn.q_proj", "weight"):  # each head's queries, and then its gates
        Tensors([], {name: tensor}).dtype(name, (2 * mixer.heads * mixer.head_dim, *tensor.shape[1:][-1:]))
        names = name, name.replace("q_proj", "gate_proj")
        return {one: views.alternate_heads(tensor, mixer.head_dim, first) for first, one in enumerate(names)}
    if layout.interleaved_rotary and name.endswith(("q_proj.weight", "k_proj.weight")):
        return {name: views.deinterleaved(tensor, mixer.head_dim)}
    return {name: tensor}
