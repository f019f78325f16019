"""Qwen3-Next and Qwen3-Coder-Next: the layers of Qwen3.5's mixtures, with their projections in another order."""

from dataclasses import replace

import numpy as np

from forerun.checkpoint import views
from forerun.models import qwen3, qwen3_5, qwen3_5_moe, qwen3_moe
from forerun.models.config import ModelConfig
from forerun.models.family import ByName, Layout
from forerun.models.layers import RECURRENT, DeltaNet, Layer
from forerun.models.settings import Settings

_QKVZ, _BA = f"{RECURRENT}.in_proj_qkvz", f"{RECURRENT}.in_proj_ba"


def _layer(settings: Settings, index: int) -> Layer:
    mlp = qwen3_moe.feed_forward(settings, index, shared=qwen3_5_moe.shared_expert(settings), gated_shared=True)
    return Layer(qwen3_5.mixer(settings, index, tiled=False), mlp)


def _by_parts(by_name: ByName, config: ModelConfig) -> ByName:
    """Two matrices have all the rows of one key head together. Each part gets a matrix of its own."""
    for index, layer in enumerate(config.layers):
        if not isinstance(net := layer.mixer, DeltaNet):
            continue
        group, within = net.value_heads // net.key_heads, f"model.layers.{index}."
        qkvz = {"qkv": [net.key_dim, net.key_dim, group * net.value_dim], "z": [group * net.value_dim]}
        for fused, parts in (_QKVZ, qkvz), (_BA, {"b": [group], "a": [group]}):
            heights = [height for own in parts.values() for height in own]
            rows = np.arange(net.key_heads * sum(heights)).reshape(net.key_heads, -1)
            if not (tensor := by_name.get(f"{within}{fused}.weight")) or tensor.shape[:1] != (rows.size,):
                continue
            del by_name[f"{within}{fused}.weight"]
            pieces = iter(np.split(rows, np.cumsum(heights), axis=1))
            for part, own in parts.items():
                order = np.concatenate([next(pieces).ravel() for _ in own])
                by_name[f"{within}{RECURRENT}.in_proj_{part}.weight"] = views.in_order(tensor, order)
    return by_name


FAMILY = replace(
    qwen3_5_moe.FAMILY,
    model_types=("qwen3_next",),
    gguf_architecture="qwen3next",
    layer=_layer,
    defaults={
        **qwen3_5_moe.FAMILY.defaults,
        "vocab_size": 151936,
        "num_local_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
    },
    safetensors=replace(qwen3_5_moe.FAMILY.safetensors, rearranged=_by_parts),
    gguf=Layout(names={**qwen3_5.FAMILY.gguf.names, "ssm_in": _QKVZ, "ssm_ba": _BA}, rearranged=_by_parts),
    vocabulary=qwen3.FAMILY.vocabulary,
)
