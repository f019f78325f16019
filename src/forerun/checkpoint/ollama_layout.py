"""From the GGUF files that Ollama's converter writes, to the layout of llama.cpp's.

A file is known by its own oddities and not by where it lies, so a copy of a blob runs too. Whatever is for pictures and
sounds stays, and is passed over as in any file.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from forerun.checkpoint import views
from forerun.checkpoint.metadata import MAX_CONTEXT, MAX_LAYERS, Metadata
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError

_STRETCHED_GEMMA = 131072  # the context of those Gemma 3 whose RoPE is slowed
_MTP_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
    "shared_head.norm": "shared_head_norm",
}


class _File:
    """`keys` are those of the architecture, and `tokenizer` those of the vocabulary, without their prefixes."""

    def __init__(self, header: Metadata, tensors: Tensors, architecture: str) -> None:
        self.architecture = architecture
        self.keys, self.tokenizer = (dict(header.under(one).values) for one in (f"{architecture}.", "tokenizer.ggml."))
        self.stated, self.tensors = Metadata(self.keys, f"{header.where}{architecture}."), dict(tensors.by_name)

    def rename_keys(self, names: Mapping[str, str]) -> None:
        for old in names.keys() & self.keys.keys():
            self.keys.setdefault(names[old], self.keys.pop(old))

    def add_keys(self, values: Mapping[str, Any]) -> None:
        self.keys.update({key: value for key, value in values.items() if not self.keys.get(key)})

    def rename_tensors(self, pattern: str, name: str) -> None:
        for old in list(filter(re.compile(pattern).search, self.tensors)):
            if (new := re.sub(pattern, name, old)) not in self.tensors:
                self.tensors[new] = self.tensors.pop(old)


def _any(file: _File) -> None:
    """It writes what a config leaves out as a zero or as nothing."""
    for key in "type", "yarn_beta_fast", "yarn_beta_slow", "beta_fast", "beta_slow", "original_context_length":
        if file.keys.get(f"rope.scaling.{key}") in (0, "", "default"):
            del file.keys[f"rope.scaling.{key}"]
    file.rename_keys({"norm_top_k_prob": "expert_weights_norm"})
    for key in "mrope_sections", "rope.mrope_section", "rope.mrope_interleaved":  # for pictures
        file.keys.pop(key, None)


def _gemma3(file: _File) -> None:
    # The converter once wrote Gemma 2's cap for the 1B. It renamed this key when it stopped that.
    if file.keys.get("rope.global.freq_base"):
        file.keys.pop("final_logit_softcapping", None)
    if file.keys.get("context_length") == _STRETCHED_GEMMA and "rope.freq_base" not in file.keys:
        file.add_keys({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    file.rename_keys({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    file.add_keys({"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6})


def _gemma4(file: _File) -> None:
    if file.tokenizer.get("model") == "llama" and file.tokenizer.get("merges"):  # its scores only count the tokens
        file.tokenizer["model"] = "gemma4"
    file.rename_tensors(r"ffn_gate_inp\.per_expert_scale$", "ffn_down_exps.scale")


def _gpt_oss(file: _File) -> None:
    file.architecture = "gpt-oss"
    if file.keys.get("rope.scaling.factor") and "rope.scaling.type" not in file.keys:
        original = file.stated.size("context_length", most=MAX_CONTEXT) / file.stated.positive("rope.scaling.factor")
        file.add_keys({"rope.scaling.type": "yarn", "rope.scaling.original_context_length": round(original)})
    if file.tokenizer.get("pre", "default") == "default":
        file.tokenizer["pre"] = "gpt-4o"
    file.rename_tensors(r"(?<=^blk\.)(\d+)\.attn_out\.", r"\1.attn_output.")
    file.rename_tensors(r"\.attn_sinks$", ".attn_sinks.weight")
    file.rename_tensors(r"(?<=^blk\.)(\d+)\.ffn_norm\.", r"\1.post_attention_norm.")
    for name in [name for name in file.tensors if ".ffn_gate_up_exps." in name]:  # the gate's and the up's rows in turn
        both = file.tensors[name]
        if name.endswith(".bias") or len(both.shape) == 3:
            del file.tensors[name]
            for first, part in enumerate(("gate", "up")):
                half = views.flat(both, 2, first) if name.endswith(".bias") else views.every_nth_row(both, 2, first)
                file.tensors[name.replace("gate_up", part)] = half


def _qwen_hybrid(file: _File) -> None:
    if not file.keys.pop("ssm.v_head_reordered", True):
        raise ModelError(f"{file.stated.where}ssm.v_head_reordered is only supported as true")
    if any(name.endswith(".ssm_ba.weight") for name in file.tensors):  # which some versions name as its successor
        file.architecture = "qwen3next"
    file.rename_tensors(r"\.ssm_dt$", ".ssm_dt.bias")
    if any(name.startswith("mtp.") for name in file.tensors) and not file.keys.get("nextn_predict_layers"):
        _append_mtp_layer(file)
    if isinstance(file.keys.get(key := "attention.head_count_kv"), list):  # with a zero for each recurrent layer
        heads, blocks = file.stated.items(key, int), file.stated.size("block_count", most=MAX_LAYERS)
        mtp = [False] * min(blocks - len(heads), file.stated.size("nextn_predict_layers", 0, least=0))
        file.keys |= {key: max(heads, default=0), "attention.recurrent_layers": [not count for count in heads] + mtp}


def _append_mtp_layer(file: _File) -> None:
    """Its tensors have kept half of their names from safetensors, and its norms the gains about zero."""
    layers = file.stated.size("block_count", most=MAX_LAYERS - 1)
    for name in list(file.tensors):
        if found := re.fullmatch(r"mtp\.(?:layers\.0\.(.+)|([a-z_.]+)\.weight)", name):
            part = found[1] or f"nextn.{_MTP_PARTS.get(found[2], found[2])}.weight"
            tensor = file.tensors.pop(name)
            shifted = views.mapped(tensor, lambda gains: gains + 1) if part.endswith("norm.weight") else tensor
            file.tensors[f"blk.{layers}.{part}"] = shifted
    file.keys |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    if isinstance(recurrent := file.keys.get("attention.recurrent_layers"), list):
        file.keys["attention.recurrent_layers"] = [*recurrent, False]


def _llama(file: _File) -> None:
    """The converter takes a head's width for the model's divided by the heads, even where the config has another."""
    file.rename_keys({"attention.head_dim": "attention.key_length"})
    rotated, heads = file.keys.get("rope.dimension_count"), file.keys.get("attention.head_count")
    is_guessed = (
        isinstance(rotated, int) and isinstance(heads, int) and rotated * heads == file.keys.get("embedding_length")
    )
    if is_guessed and file.keys.get("attention.key_length", rotated) != rotated:
        del file.keys["rope.dimension_count"]


def _lfm2(file: _File) -> None:
    if "output_norm.weight" in file.tensors:
        file.rename_tensors(r"^output_norm\.", "token_embd_norm.")
        file.tokenizer["pre"] = "lfm2"
    if gate := file.tensors.get("blk.0.ffn_gate.weight"):  # the key may have the config's width, before its adjustment
        file.keys["feed_forward_length"] = gate.shape[0]


def _mistral3(file: _File) -> None:
    names = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "mscale_all_dim": "yarn_log_multiplier"}
    file.rename_keys({f"rope.scaling.{old}": f"rope.scaling.{new}" for old, new in names.items()})
    if file.keys.get("rope.scaling_beta"):  # the first files lack the multiplier, which all such models have
        file.keys.setdefault("rope.scaling.yarn_log_multiplier", 1.0)
    file.rename_keys({"rope.scaling_beta": "attention.temperature_scale"})
    if file.keys.get("rope.scaling.mscale") == 1:
        del file.keys["rope.scaling.mscale"]


_TRANSLATIONS: dict[str, Callable[[_File], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen_hybrid),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    "llama": _llama,
    "mistral3": _mistral3,
}


def in_llama_layout(header: Metadata, tensors: Tensors) -> tuple[Metadata, Tensors]:
    """A file that is in that layout already comes back as it is."""
    if not isinstance(theirs := header.get("general.architecture"), str):
        return header, tensors
    file = _File(header, tensors, theirs)
    _any(file)
    if translate := _TRANSLATIONS.get(theirs):
        translate(file)
    ours = file.architecture
    values = {key: value for key, value in header.values.items() if not key.startswith(f"{theirs}.")}
    values |= {f"{ours}.{key}": value for key, value in file.keys.items()} | {"general.architecture": ours}
    values |= {f"tokenizer.ggml.{key}": value for key, value in file.tokenizer.items()}
    return Metadata(values, header.where), Tensors(tensors.files, file.tensors)
