"""Granite 4: Mamba-2 layers between attention that has no positions, with a plain MLP or with experts beside it."""

from dataclasses import replace

from forerun.checkpoint.metadata import MAX_HEAD_DIM
from forerun.errors import UnsupportedError
from forerun.models import granite, granite_moe
from forerun.models.family import Layout
from forerun.models.layers import MAX_TAPS, RECURRENT, Layer, Mamba
from forerun.models.settings import Settings

_UNLIMITED = (None, [0, float("inf")], [0, {"__float__": "Infinity"}])
_MAMBA_PARTS = ("in_proj", "conv1d", "dt_bias", "A_log", "D", "norm", "out_proj")


def _mamba(settings: Settings, index: int) -> Mamba:
    settings.require("mamba_proj_bias", False)
    limit = settings.json.get("time_step_limit")
    if (list(limit) if isinstance(limit, tuple) else limit) not in _UNLIMITED:
        raise UnsupportedError("config.json: the option time_step_limit is only supported as [0, Infinity]")
    heads = settings.size("mamba_n_heads", "ssm.time_step_rank", most=MAX_HEAD_DIM)
    values = settings.size("mamba_expand", "ssm.inner_size") * (1 if settings.is_gguf else settings.hidden)
    if values % heads or values > heads * MAX_HEAD_DIM:
        raise UnsupportedError(
            f"the {values} values of a Mamba layer must make {heads} heads of at most {MAX_HEAD_DIM}"
        )
    return Mamba(
        key_heads=settings.size("mamba_n_groups", "ssm.group_count", most=MAX_HEAD_DIM),
        value_heads=heads,
        key_dim=settings.size("mamba_d_state", "ssm.state_size", most=MAX_HEAD_DIM),
        value_dim=values // heads,
        taps=settings.size("mamba_d_conv", "ssm.conv_kernel", most=MAX_TAPS),
        convolution_bias=settings.flag("mamba_conv_bias", "", f"blk.{index}.ssm_conv1d.bias" in settings.tensors),
    )


def _layer(settings: Settings, index: int) -> Layer:
    rotates = settings.is_gguf or settings.json.get("position_embedding_type") == "rope"
    is_mamba = settings.is_recurrent(index, True)
    mixer = _mamba(settings, index) if is_mamba else granite.attention(settings, index, rotates=rotates)
    if settings.flag("num_local_experts", "expert_count", False):
        return Layer(mixer, granite_moe.experts(settings, index, "shared_intermediate_size"))
    settings.ignore("expert_")
    return Layer(mixer, settings.mlp(index, "shared_intermediate_size"))


FAMILY = replace(
    granite_moe.FAMILY,
    model_types=("granitemoehybrid",),
    gguf_architecture="granitehybrid",
    layer=_layer,
    defaults={
        **granite_moe.FAMILY.defaults,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    },
    safetensors=Layout(
        names={
            **granite_moe.FAMILY.safetensors.names,
            **{f"mamba.{part}": f"{RECURRENT}.{part}" for part in _MAMBA_PARTS},
        }
    ),
)
