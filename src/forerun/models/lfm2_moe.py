"""LFM2's mixtures of experts, such as the 8B-A1B. Their first layers are dense, and sigmoids weigh the experts."""

from dataclasses import replace

from forerun.models import lfm2
from forerun.models.family import Layout
from forerun.models.layers import Layer
from forerun.models.naming import CHOICE_BIAS, EXPERTS, ROUTER
from forerun.models.settings import Settings


def _layer(settings: Settings, index: int) -> Layer:
    if index < settings.size("num_dense_layers", "leading_dense_block_count", 0, least=0):
        return Layer(lfm2.mixer(settings, index), settings.mlp(index))
    experts = settings.experts(
        index,
        "moe_intermediate_size",
        sigmoid=True,
        choice_bias=settings.flag("use_expert_bias", "", f"blk.{index}.exp_probs_b.bias" in settings.tensors),
        normalised=settings.flag("norm_topk_prob", "expert_weights_norm", True),
        scale=settings.factor("routed_scaling_factor", "expert_weights_scale", 1),
    )
    return Layer(lfm2.mixer(settings, index), experts)


FAMILY = replace(
    lfm2.FAMILY,
    model_types=("lfm2_moe",),
    gguf_architecture="lfm2moe",
    layer=_layer,
    defaults={
        **lfm2.FAMILY.defaults,
        "num_dense_layers": 2,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
        "use_expert_bias": True,
    },
    normalised_config=lfm2.with_usual_keys,
    safetensors=Layout(
        names={
            **lfm2.FAMILY.safetensors.names,
            "feed_forward.gate": ROUTER,
            "feed_forward.expert_bias": CHOICE_BIAS,
            **{f"feed_forward.experts.*.{theirs}": f"{EXPERTS}.*.{ours}" for theirs, ours in lfm2.MLP_PARTS.items()},
            **{f"feed_forward.experts.{part}_proj": f"{EXPERTS}.{part}_proj" for part in ("gate_up", "down")},
        }
    ),
    gguf=Layout(names={**lfm2.FAMILY.gguf.names, "exp_probs_b": CHOICE_BIAS}),
    vocabulary=replace(lfm2.FAMILY.vocabulary, templates=("lfm2_moe",)),
)
