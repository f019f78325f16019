"""Qwen3.5 and its successors, the dense text models: Gated DeltaNet layers between gated attention."""

from forerun.checkpoint.metadata import MAX_HEAD_DIM
from forerun.models.family import Family, Layout, Vocabulary
from forerun.models.layers import MAX_TAPS, Attention, DeltaNet, Layer
from forerun.models.settings import Settings


def mixer(settings: Settings, index: int, *, tiled: bool) -> Attention | DeltaNet:
    interval = settings.size("full_attention_interval", "full_attention_interval", 4)
    if not settings.is_recurrent(index, (index + 1) % interval > 0):
        return settings.attention(index, qk_norm=True, gated=True, rotary=settings.rope(partial=True).rotary)
    heads = settings.size("linear_num_value_heads", "ssm.time_step_rank", most=MAX_HEAD_DIM)
    together = heads if settings.is_gguf else 1
    width = settings.size("linear_value_head_dim", "ssm.inner_size", most=together * MAX_HEAD_DIM, least=together)
    return DeltaNet(
        key_heads=settings.size("linear_num_key_heads", "ssm.group_count", most=MAX_HEAD_DIM),
        value_heads=heads,
        key_dim=settings.size("linear_key_head_dim", "ssm.state_size", most=MAX_HEAD_DIM),
        value_dim=width // together,
        taps=settings.size("linear_conv_kernel_dim", "ssm.conv_kernel", most=MAX_TAPS),
        tiled=tiled,
    )


FAMILY = Family(
    model_types=("qwen3_5_text", "qwen3_5"),
    gguf_architecture="qwen35",
    layer=lambda settings, index: Layer(mixer(settings, index, tiled=settings.is_gguf), settings.mlp(index)),
    defaults={
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    safetensors=Layout(gain_offset=1),
    gguf=Layout(names={"post_attention_norm": "post_attention_layernorm"}, tiled_values=True),
    vocabulary=Vocabulary(pre_tokenizers={"<|im_start|>": "qwen35"}, templates=("qwen3_5",)),
    mtp=True,
)
