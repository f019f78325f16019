"""Granite 3's mixtures of experts."""

from dataclasses import replace

from forerun.models import granite
from forerun.models.naming import EXPERTS, ROUTER

FAMILY = replace(
    granite.FAMILY,
    model_types=("granitemoe",),
    gguf_architecture="granitemoe",
    defaults={**granite.FAMILY.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    has_experts=lambda config, layer: True,
    # As released, and as transformers names them in memory.
    safetensors_names={
        **{f"block_sparse_moe.{name}": ROUTER for name in ("router.layer", "router")},
        **{f"block_sparse_moe.{name}": f"{EXPERTS}.gate_up_proj" for name in ("input_linear", "experts.gate_up_proj")},
        **{f"block_sparse_moe.{name}": f"{EXPERTS}.down_proj" for name in ("output_linear", "experts.down_proj")},
    },
)
