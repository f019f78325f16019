"""A folder as Ollama keeps its models, and files as its converter writes them."""

import hashlib
import json
import re

import gguf
import numpy as np
from support.gguf_models import finished

_EYES_AND_EARS = "v.blk.0.attn_q.weight", "a.blk.0.norm.weight", "mm.input_projection.weight"
_MTP_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
_TENSOR_NAMES = {
    "gpt-oss": {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    "gemma4": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
    **dict.fromkeys(("lfm2", "lfm2moe"), {"token_embd_norm": "output_norm"}),  # noqa: RUF024
}


def add_to_ollama(store, name, **layers):
    """`name` is host/namespace/model/tag, and each layer is its bytes."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    config = {"config": listed.pop(list(layers).index("config"))} if "config" in layers else {}
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed} | config))
    return manifest


def _own_keys(architecture, keys, tensors):
    keys |= {"vision.block_count": 1, "vision.patch_size": 16, "audio.block_count": 1, "image_token_id": 7}
    if (recurrent := keys.pop("attention.recurrent_layers", None)) is not None:
        layers = keys["block_count"] = keys["block_count"] - keys.pop("nextn_predict_layers", 0)
        keys["attention.head_count_kv"] = [keys["attention.head_count_kv"] * (not one) for one in recurrent[:layers]]
        keys |= {"mrope_sections": [2, 1, 1], "rope.mrope_section": [2, 1, 1], "rope.mrope_interleaved": True}
        keys |= {"rope.dimension_sections": [2, 1, 1], "norm_top_k_prob": architecture != "qwen35" or None}
        keys["ssm.v_head_reordered"] = architecture != "qwen3next" or None
        for name in list(tensors):
            if name.startswith(f"blk.{layers}."):
                part, values = name.split(".", 2)[2], tensors.pop(name)
                own = re.fullmatch(r"nextn\.(\w+)\.weight", part)
                part = f"{_MTP_NAMES.get(own[1], 'norm')}.weight" if own else f"layers.0.{part}"
                tensors[f"mtp.{part}"] = values - name.endswith("norm.weight")
    if architecture == "gpt-oss":
        del keys["rope.scaling.type"]
    if architecture == "mistral3":
        keys["rope.scaling_beta"] = keys.pop("attention.temperature_scale")
        keys["rope.scaling.mscale_all_dim"] = keys.pop("rope.scaling.yarn_log_multiplier")
        keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
    if architecture == "lfm2":
        keys["feed_forward_length"] = keys["feed_forward_length"] * 3 // 2
    if architecture == "llama":
        keys["attention.head_dim"] = keys["attention.key_length"]
        keys["rope.dimension_count"] = keys["embedding_length"] // keys["attention.head_count"]


def in_ollamas_layout(source, path, architecture=None, keeps_vocabulary=False, edit=None):
    """From a file of floats in llama.cpp's. benchmarks/families_versus_llama.py runs the real converter."""
    reader = gguf.GGUFReader(source)
    stated = {key: field.contents() for key, field in reader.fields.items()}
    usual, tensors = stated["general.architecture"], {}
    for tensor in reader.tensors:
        name = tensor.name
        for old, new in _TENSOR_NAMES.get(usual, {"ssm_dt.bias": "ssm_dt"}).items():
            name = name.replace(old, new)
        tensors[name] = np.array(tensor.data)
    keys, words = (
        {key.removeprefix(start): value for key, value in stated.items() if key.startswith(start)}
        for start in (f"{usual}.", "tokenizer.ggml.")
    )
    _own_keys(usual, keys, tensors)
    tensors |= dict.fromkeys(_EYES_AND_EARS, np.ones((4, 4), "f4"))
    if edit:
        edit(tensors)
    if not keeps_vocabulary:
        words |= {"pre": "default", "scores": list(map(float, range(len(words["tokens"]))))}
        words["model"] = words["model"].replace("gemma4", "llama")
    writer = gguf.GGUFWriter(path, architecture := architecture or usual.replace("-", ""))
    for start, own in (f"{architecture}.", keys), ("tokenizer.ggml.", words):
        for key, value in own.items():
            if value is not None:
                writer.add_key_value(start + key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    return finished(writer, path)
