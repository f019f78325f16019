"""Gives tensors from either kind of file the names and row order that most safetensors have. Families add theirs."""

import re
from dataclasses import replace
from itertools import product

import numpy as np

from forerun.checkpoint.tensors import FLOATS, Tensor, Tensors
from forerun.errors import ModelError
from forerun.models import views
from forerun.models.config import DELTA, ModelConfig

# The norms of a family with `output_norms`.
OUT_NORM, DOWN_NORM = "self_attn.out_layernorm", "post_feedforward_layernorm"
ROUTER, EXPERTS = "mlp.gate", "mlp.experts"  # an expert's number follows the second
SHARED_EXPERT, SHARED_LOGIT = "mlp.shared_expert", "mlp.shared_expert_gate"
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
    **{f"ffn_{part}_shexp": f"{SHARED_EXPERT}.{part}_proj" for part in ("gate", "up", "down")},
}
_DELTA_FROM_GGUF = {
    "attn_qkv": f"{DELTA}.in_proj_qkv",
    "attn_gate": f"{DELTA}.in_proj_z",
    "attn_qkv_gate": f"{DELTA}.in_proj_qkv_z",
    "ssm_beta": f"{DELTA}.in_proj_b",
    "ssm_alpha": f"{DELTA}.in_proj_a",
    "ssm_beta_alpha": f"{DELTA}.in_proj_b_a",
    "ssm_conv1d": f"{DELTA}.conv1d",
    "ssm_a": f"{DELTA}.rates",
    "ssm_dt": f"{DELTA}.dt",
    "ssm_norm": f"{DELTA}.norm",
    "ssm_out": f"{DELTA}.out_proj",
}
_GGUF_ROTARY = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")  # read with the config
_TEXT_MODEL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # within one that also sees images
_NAME = re.compile(r"\A(?:(?:blk|model\.layers)\.(\d+)\.)?(.*?)(?:\.(weight|bias))?\Z", re.DOTALL)


def from_safetensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    by_name, offset = {}, config.family.gain_offset
    for stored_name, tensor in tensors.by_name.items():
        layer, part, ending = _parsed(_TEXT_MODEL.sub("", stored_name))
        if part == f"{DELTA}.A_log":
            part, tensor = f"{DELTA}.rates", views.mapped(tensor, lambda logarithms: -np.exp(logarithms))
        elif part == f"{DELTA}.dt_bias":
            part, ending = f"{DELTA}.dt", "bias"
        elif offset and part.endswith("norm") and not part.startswith(DELTA):
            tensor = views.mapped(tensor, lambda gains: gains + offset)
        by_name[_name(layer, config.family.safetensors_names.get(part, part), ending)] = tensor
    return Tensors(tensors.files, _rearranged(config.family.safetensors_rearranged(by_name), config))


def from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    names, by_name = {**_FROM_GGUF, **config.family.gguf_names}, {}
    recurrent = set(map(str, config.delta.layers if config.delta else ()))
    drafting = set(map(str, range(config.layers, config.layers + config.mtp_layers)))
    for name, tensor in tensors.by_name.items():
        layer, part, ending = _parsed(name)
        if name not in _GGUF_ROTARY and layer not in drafting and not name.startswith(config.family.gguf_unread):
            part = _DELTA_FROM_GGUF.get(part, part) if layer in recurrent else part
            by_name[_name(layer, names.get(part, part), ending)] = tensor
    by_name = _rearranged(by_name, config)
    for name, tensor in by_name.items():
        if config.family.gguf_interleaved_rotary and name.endswith(("q_proj.weight", "k_proj.weight")):
            by_name[name] = views.deinterleaved(tensor, config.head_dim)
    return Tensors(tensors.files, by_name)


def mtp_from_safetensors(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Those of the first MTP layer, named as the only layer of `config.mtp()`."""
    by_name = {}
    for name, tensor in tensors.by_name.items():
        if match := re.fullmatch(r"(?:model\.)?mtp\.(?:layers\.0\.(.*)|(\w+)\.weight)", _TEXT_MODEL.sub("", name)):
            part = match[1] or f"{MTP}.{_MTP_FROM_SAFETENSORS.get(match[2], match[2])}.weight"
            by_name[f"model.layers.0.{part}"] = tensor
    return from_safetensors(Tensors(tensors.files, by_name), config.mtp())


def mtp_from_gguf(tensors: Tensors, config: ModelConfig) -> Tensors:
    layer = f"blk.{config.layers}."
    own = {name.replace(layer, "blk.0."): tensor for name, tensor in tensors.by_name.items() if name.startswith(layer)}
    return from_gguf(Tensors(tensors.files, own), config.mtp())


def _parsed(name: str) -> tuple[str, str, str]:
    """The layer's number if there is one, the part, and the ending. A parameter with no ending counts as a weight."""
    [(layer, part, ending)] = _NAME.findall(name)
    return layer, part, ending or "weight"


def _name(layer: str, part: str, ending: str) -> str:
    return f"{f'model.layers.{layer}.' if layer else ''}{part}.{ending}"


def _rearranged(by_name: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    by_name = _unfused(_unstacked(by_name, config), config)
    for name, tensor in list(by_name.items()):
        if name.endswith(f"{DELTA}.conv1d.weight"):
            by_name[name] = views.by_columns(tensor)
        elif EXPERTS in name and name.endswith(".bias") and tensor.dtype in FLOATS:
            by_name[name] = views.flat(tensor)
        elif _is_unread_key(name, config):
            del by_name[name]
        elif name.endswith(f"{SHARED_LOGIT}.weight") and len(tensor.shape) == 1 and tensor.dtype in FLOATS:
            by_name[name] = views.as_row(tensor)
        elif config.family.gated_attention and name.endswith("self_attn.q_proj.weight"):
            Tensors([], by_name).dtype(name, (2 * config.heads * config.head_dim, config.hidden))
            for first, part in enumerate(("q_proj", "gate_proj")):  # each head's queries, and then its gates
                by_name[name.replace("q_proj", part)] = views.alternate_heads(tensor, config.head_dim, first)
    return by_name


def _layer_of(name: str, config: ModelConfig) -> int | None:
    layer = _parsed(name)[0]
    return int(layer) if 0 < len(layer) < 5 and int(layer) < config.layers else None


def _is_unread_key(name: str, config: ModelConfig) -> bool:
    """Some files keep the weights of the keys and values in layers that borrow theirs."""
    layer = _layer_of(name, config) if ".self_attn.k_" in name or ".self_attn.v_" in name else None
    return layer is not None and config.projections(layer) == "q"


def _unstacked(by_name: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Gives each expert matrices of its own."""
    if not (experts := config.experts):
        return by_name
    for layer, part in product(experts.layers, ("gate", "up", "gate_up", "down")):
        within, ending = f"model.layers.{layer}.{EXPERTS}", f"{part}_proj.weight"
        if not (stack := by_name.pop(f"{within}.{ending}", None)):
            continue
        if len(stack.shape) != 3 or stack.shape[0] != experts.count:
            raise ModelError(
                f"the tensor {stack.name} has the shape {stack.shape}, but the config implies {experts.count} matrices"
            )
        matrix, rows = replace(stack, shape=stack.shape[1:]), stack.shape[1]
        by_name |= {f"{within}.{at}.{ending}": views.rows_from(matrix, at * rows, rows) for at in range(experts.count)}
    return by_name


def _unfused(by_name: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Splits fused tensors. One of the wrong height stays whole, so its pieces are reported as missing."""
    projections: dict[str, dict[str, int]] = {}
    if config.delta:
        for parts in ("qkv", "z"), ("b", "a"):
            names = [f"{DELTA}.in_proj_{part}" for part in parts]
            projections[f"{DELTA}.in_proj_{'_'.join(parts)}"] = {name: config.delta.rows[name] for name in names}
    for name, tensor in list(by_name.items()):
        if "self_attn.qkv_proj" in name and (layer := _layer_of(name, config)) is not None:
            projections["self_attn.qkv_proj"] = rows_of = config.qkv_rows(layer)
            rows_of["self_attn.q_proj"] += rows_of.pop("self_attn.gate_proj", 0)
        width = config.experts.width if config.experts and EXPERTS in name else config.intermediate
        for fused, pieces in *projections.items(), ("gate_up_proj", dict.fromkeys(("gate_proj", "up_proj"), width)):
            if fused in name and name in by_name and tensor.shape[:1] == (sum(pieces.values()),):
                del by_name[name]
                first = 0
                for piece, rows in pieces.items():
                    by_name[name.replace(fused, piece)] = views.rows_from(tensor, first, rows)
                    first += rows
    return by_name
