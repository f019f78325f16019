"""Writes a GGUF file of random weights in the shape of a large model or its drafter, for the benchmarks to time."""

import argparse
import math

import gguf
import numpy as np

SLAB = 1 << 20  # weights. Every matrix repeats one random slab, which changes no timing
Type = gguf.GGMLQuantizationType
MASK = 300
TIED, UNTIED = {"token_embd": None}, {"token_embd": None, "output": None}  # None for a row for each token


def attention(hidden, heads, kv_heads, head_dim, qk_norm=True, gated=False):
    return {
        "attn_norm": (hidden,),
        "attn_q": ((1 + gated) * heads * head_dim, hidden),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * head_dim, hidden)),
        "attn_output": (hidden, heads * head_dim),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm") if qk_norm else (), (head_dim,)),
    }


def mlp(hidden, inner, norm="ffn_norm"):
    return {norm: (hidden,), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}


def experts(hidden, inner, count, shared=0, norm="ffn_norm"):
    shapes = {norm: (hidden,), "ffn_gate_inp": (count, hidden)}
    for ending, stack, width in ("exps", (count,), inner), ("shexp", (), shared):
        shapes |= {f"{name}_{ending}": (*stack, *own) for name, own in mlp(hidden, width).items() if own[1:] and width}
    return shapes


def header(hidden, inner, heads, kv_heads, head_dim):
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": head_dim, "value_length": head_dim}
    sizes = {f"attention.{key}": size for key, size in sizes.items()}
    return sizes | {"embedding_length": hidden, "feed_forward_length": inner}


def llama_3_8b():
    layer = attention(4096, 32, 8, 128, qk_norm=False) | mlp(4096, 14336)
    return "llama", header(4096, 14336, 32, 8, 128) | {"vocab_size": 128256}, [layer] * 32, UNTIED


def qwen3_4b():
    layer = attention(2560, 32, 8, 128) | mlp(2560, 9728)
    return "qwen3", header(2560, 9728, 32, 8, 128) | {"vocab_size": 151936}, [layer] * 36, TIED


def large_vocabulary():
    """Gemma 3 270M's sizes, most of whose weights are its embedding."""
    layer = attention(640, 4, 1, 256) | mlp(640, 2048)
    return "qwen3", header(640, 2048, 4, 1, 256) | {"vocab_size": 262144}, [layer] * 18, TIED


def qwen3_0_6b():
    layer = attention(1024, 16, 8, 128) | mlp(1024, 3072)
    return "qwen3", header(1024, 3072, 16, 8, 128) | {"vocab_size": 151936}, [layer] * 28, TIED


def dspark(shape, vocab_size, inputs):
    """As DeepSeek publishes them: five of the model's layers, a block of seven, and a Markov head of rank 256."""
    hidden, inner, *heads = shape
    settings = header(*shape) | {"vocab_size": vocab_size, "block_size": 7, "target_layers": inputs}
    own = {"fc": (hidden, len(inputs) * hidden), "enc.output_norm": (hidden,)}
    own |= dict.fromkeys(("markov_w1", "markov_w2"), (vocab_size, 256))
    return "dflash", settings, [attention(hidden, *heads) | mlp(hidden, inner)] * 5, own


def qwen3_30b_a3b():
    """A quarter of its 48 layers."""
    layer = attention(2048, 32, 4, 128) | experts(2048, 768, 128)
    settings = {"vocab_size": 151936, "expert_count": 128, "expert_used_count": 8, "expert_feed_forward_length": 768}
    return "qwen3moe", header(2048, 6144, 32, 4, 128) | settings, [layer] * 12, UNTIED


def ssm(groups, heads, values):
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": groups, "time_step_rank": heads, "inner_size": values}
    return {f"ssm.{key}": size for key, size in sizes.items()}


def delta_net(hidden):
    shapes = {
        "attn_norm": (hidden,),
        "attn_qkv": (8192, hidden),
        "attn_gate": (4096, hidden),
        "ssm_out": (hidden, 4096),
    }
    return shapes | {"ssm_conv1d": (8192, 4), "ssm_a": (32,), "ssm_dt": (32,), "ssm_norm": (128,)}


def qwen3_5_4b():
    feed_forward = mlp(2560, 9216, "post_attention_norm")
    recurrent = delta_net(2560) | {"ssm_beta": (32, 2560), "ssm_alpha": (32, 2560)}
    layers = [recurrent | feed_forward] * 3 + [attention(2560, 16, 4, 256, gated=True) | feed_forward]
    settings = {"vocab_size": 248320, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return "qwen35", header(2560, 9216, 16, 4, 256) | ssm(16, 32, 4096) | settings, layers * 8, TIED


def qwen3_next():
    """A sixth of its 48 layers, and as much of its vocabulary."""
    feed_forward = experts(2048, 512, 512, 512, "post_attention_norm") | {"ffn_gate_inp_shexp": (2048,)}
    mixers = [delta_net(2048) | {"ssm_ba": (64, 2048)}] * 3 + [attention(2048, 16, 2, 256, gated=True)]
    settings = {
        "vocab_size": 151936 // 6 + 22,
        "rope.dimension_count": 64,
        "expert_count": 512,
        "expert_used_count": 10,
    }
    settings |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512} | ssm(16, 32, 4096)
    return "qwen3next", header(2048, 5120, 16, 2, 256) | settings, [one | feed_forward for one in mixers] * 2, UNTIED


def ministral_3b():
    layer = attention(3072, 32, 8, 128, qk_norm=False) | mlp(3072, 9216)
    settings = {"vocab_size": 131072, "attention.temperature_scale": 0.1, "rope.scaling.original_context_length": 16384}
    return "mistral3", header(3072, 9216, 32, 8, 128) | settings, [layer] * 26, TIED


def lfm2(attending, feed_forwards, inner):
    convolution = {"attn_norm": (2048,), "shortconv.conv": (2048, 3)}
    convolution |= {"shortconv.in_proj": (6144, 2048), "shortconv.out_proj": (2048, 2048)}
    layers = [
        (attention(2048, 32, 8, 64) if at in attending else convolution) | one for at, one in enumerate(feed_forwards)
    ]
    settings = header(2048, inner, 32, [8 * ("attn_q" in layer) for layer in layers], 64)
    return settings | {"vocab_size": 65536, "shortconv.l_cache": 3}, layers, TIED | {"token_embd_norm": (2048,)}


def lfm2_8b_a1b():
    sparse = experts(2048, 1792, 32) | {"exp_probs_b.bias": (32,)}
    settings, *tensors = lfm2((2, 6, 10, 14, 18, 21), [mlp(2048, 7168)] * 2 + [sparse] * 22, 7168)
    settings |= {"expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 1792}
    return "lfm2moe", settings | {"expert_gating_func": 2, "leading_dense_block_count": 2}, *tensors


def granite_4(shape, heads, feed_forward, **settings):
    hidden, _, *attending = shape
    mamba = {"attn_norm": (hidden,), "ssm_in": (4 * hidden + 256 + heads, hidden), "ssm_out": (hidden, 2 * hidden)}
    mamba |= {"ssm_conv1d": (2 * hidden + 256, 4), "ssm_conv1d.bias": (2 * hidden + 256,), "ssm_dt": (heads,)}
    mamba |= {"ssm_a": (heads, 1), "ssm_d": (heads, 1), "ssm_norm": (1, 2 * hidden)}
    mixers = ([mamba] * 5 + [attention(hidden, *attending, qk_norm=False)] + [mamba] * 4) * 4
    settings |= header(*shape) | ssm(1, heads, 2 * hidden) | {"vocab_size": 100352, "rope.scaling.finetuned": False}
    settings |= {"attention.head_count_kv": [shape[3] * ("attn_q" in one) for one in mixers], "logit_scale": 8.0}
    return "granitehybrid", settings, [one | feed_forward for one in mixers], TIED


def granite_4_tiny():
    settings = {"expert_count": 64, "expert_used_count": 6, "expert_shared_feed_forward_length": 1024}
    return granite_4((1536, 512, 12, 4, 128), 48, experts(1536, 512, 64, 1024), **settings)


def gpt_oss_20b():
    layer = attention(2880, 64, 8, 64, qk_norm=False) | {"post_attention_norm": (2880,), "attn_sinks": (64,)}
    layer |= {"ffn_gate_inp": (32, 2880)} | {f"ffn_{part}_exps": (32, 2880, 2880) for part in ("gate", "up", "down")}
    layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    settings = {"vocab_size": 201088, "expert_count": 32, "expert_used_count": 4, "expert_feed_forward_length": 2880}
    return "gpt-oss", header(2880, 2880, 64, 8, 64) | settings | {"attention.sliding_window": 128}, [layer] * 24, UNTIED


SHAPES = {
    "llama-3-8b": llama_3_8b,
    "large-vocabulary": large_vocabulary,
    "qwen3-0.6b": qwen3_0_6b,
    "qwen3-4b": qwen3_4b,
    "qwen3-4b-dspark": lambda: dspark((2560, 9728, 32, 8, 128), 151936, [2, 10, 18, 26, 34]),
    "smollm2-1.7b-dspark": lambda: dspark((2048, 8192, 32, 32, 64), 49152, [2, 7, 12, 17, 22]),
    "qwen3-30b-a3b": qwen3_30b_a3b,
    "qwen3.5-4b": qwen3_5_4b,
    "qwen3-next-80b-a3b": qwen3_next,
    "ministral-3-3b": ministral_3b,
    "lfm2-1.2b": lambda: ("lfm2", *lfm2((2, 5, 8, 10, 12, 14), [mlp(2048, 8192)] * 16, 8192)),
    "lfm2-8b-a1b": lfm2_8b_a1b,
    "granite-4-h-micro": lambda: granite_4((2048, 8192, 32, 8, 64), 64, mlp(2048, 8192)),
    "granite-4-h-tiny": granite_4_tiny,
    "gpt-oss-20b": gpt_oss_20b,
}


def slab_of(kind, random):
    """The gguf package cannot quantise to the K types, but any codes are weights once the scales are set."""
    if kind not in (Type.Q4_K, Type.Q6_K):
        return gguf.quantize(random.normal(0, 0.02, SLAB).astype(np.float32), kind)
    blocks = random.integers(0, 256, (SLAB // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind == Type.Q4_K:
        blocks[:, :4] = np.float16([8e-5, 6e-4]).view(np.uint8)
    else:
        blocks[:, -2:] = np.float16([1.5e-5]).view(np.uint8)
    return blocks.ravel()


def type_of(name, kind, architecture, layers):
    if architecture == "gpt-oss" and name.endswith("_exps"):  # in every file
        return Type.MXFP4
    if kind != "Q4_K_M":
        return Type[kind]
    if not name.endswith(("attn_v", "ffn_down")):
        return Type.Q6_K if name in ("token_embd", "output") else Type.Q4_K
    layer = int(name.split(".")[1])  # llama-quantize gives half of the layers more bits
    return Type.Q6_K if not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2 else Type.Q4_K


def add_vocabulary(writer, size, source):
    if source:
        for key, field in gguf.GGUFReader(source).fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), *field.types)
        return
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["a", "b", "ab", *(f"t{token}" for token in range(3, size))])
    writer.add_token_merges(["a b"])
    writer.add_mask_token_id(MASK)


def write(path, kind, architecture, settings, layers, outer, vocabulary=None):
    random, hidden = np.random.default_rng(0), settings["embedding_length"]
    shapes = {name: shape or (settings["vocab_size"], hidden) for name, shape in outer.items()}
    shapes |= {} if "token_embd_norm" in outer else {"output_norm": (hidden,)}
    shapes |= {f"blk.{at}.{name}": shape for at, layer in enumerate(layers) for name, shape in layer.items()}
    kinds = {name: type_of(name, kind, architecture, len(layers)) for name in shapes}
    slabs = {one: slab_of(one, random) for one in sorted(set(kinds.values()))}
    writer = gguf.GGUFWriter(path, architecture)
    settings |= {"block_count": len(layers), "context_length": 8192, "attention.layer_norm_rms_epsilon": 1e-5}
    for key, value in settings.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, value_type)
    add_vocabulary(writer, settings["vocab_size"], vocabulary)
    floats = {
        name
        for name, shape in shapes.items()
        if min(shape) == 1 or len(shape) == 1 or name.endswith(("gate_inp", "conv1d", "conv", ".bias"))
    }
    for name, shape in shapes.items():
        size = 4 * math.prod(shape) if name in floats else math.prod(shape) * slabs[kinds[name]].nbytes // SLAB
        ending = {"ssm_a": "", "ssm_d": "", "bias": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
        writer.add_tensor_info(
            name + ending, shape, np.dtype(np.float32), size, None if name in floats else kinds[name]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        if name not in floats:
            writer.write_tensor_data(np.resize(slab := slabs[kinds[name]], math.prod(shape) * len(slab) // SLAB))
        elif name.endswith(".bias"):
            writer.write_tensor_data(np.zeros(shape, np.float32))
        elif len(shape) == 1 or min(shape) == 1:
            writer.write_tensor_data(np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32))
        else:
            writer.write_tensor_data(random.normal(0, shape[1] ** -0.5, shape).astype(np.float32))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=("F16", "Q4_0", "Q4_K_M", "Q8_0"))
    parser.add_argument("path")
    parser.add_argument("--vocabulary", help="a GGUF file whose tokenizer to take, such as llama.cpp's ggml-vocab-*")
    options = parser.parse_args()
    write(options.path, options.type, *SHAPES[options.shape](), options.vocabulary)
