"""Granite 3's mixtures of experts."""

from dataclasses import replace

from forerun.models import granite
from forerun.models.family import Layout
from forerun.models.layers import Experts, Layer, Mlp
from forerun.models.naming import EXPERTS, ROUTER
from forerun.models.settings import Settings


def experts(settings: Settings, index: int, shared_key: str = "") -> Experts:
    shared = settings.size(shared_key, "expert_shared_feed_forward_length", 0, least=0)
    return settings.experts(index, shared=Mlp(shared) if shared else None)


FAMILY = replace(
    granite.FAMILY,
    model_types=("granitemoe",),
    gguf_architecture="granitemoe",
    layer=lambda settings, index: Layer(granite.attention(settings, index), experts(settings, index)),
    defaults={**granite.FAMILY.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    # As released, and as transformers names them in memory.
    safetensors=Layout(
        names={
            **granite.FAMILY.safetensors.names,
            **{f"block_sparse_moe.{name}": ROUTER for name in ("router.layer", "router")},
            **{
                f"block_sparse_moe.{name}": f"{EXPERTS}.gate_up_proj"
                for name in ("input_linear", "experts.gate_up_proj")
            },
            **{f"block_sparse_moe.{name}": f"{EXPERTS}.down_proj" for name in ("output_linear", "experts.down_proj")},
        }
    ),
)
