"""Random block drafters in the published layouts, and their arithmetic in plain PyTorch."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from support.gguf_models import byte_vocabulary
from torch.nn import functional

MASK, HEAD_DIM, HEADS, KV_HEADS, RANK, LISTED = 255, 16, 4, 2, 32, 200
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12, "use_sliding_window": True}
LAYOUTS = {
    "DFlash": {"kind": "dflash"},
    "DFlash with windows": {"kind": "dflash", "settings": _MIXED},
    "DFlash with two-way windows": {"kind": "dflash", "settings": _MIXED | {"is_causal": False}},
    "DFlash with causal layers": {"kind": "dflash", "settings": _MIXED | {"is_causal": True}},
    "DFlash with biases": {"kind": "dflash", "settings": {"attention_bias": True}},
    "DFlash of the last layer": {"kind": "dflash", "outputs": (0, 2, 3)},
    "DFlash of DSpark's authors": {"kind": "dflash", "layout": "deepspec"},
    "DFlash of speculators": {"kind": "dflash", "layout": "speculators", "settings": _MIXED},
    "DSpark": {"kind": "dspark", "layout": "deepspec"},
    "DSpark with neighbouring pairs": {
        "kind": "dspark",
        "layout": "deepspec",
        "settings": {"rope_is_neox_style": False},
    },
    "DSpark for Gemma 4": {"kind": "dspark", "layout": "deepspec", "gemma": True},
    "DSpark of speculators": {"kind": "dspark", "layout": "speculators"},
    "DFlash2": {"kind": "dflash2"},
    "DFlash2 with scaled logits": {
        "kind": "dflash2",
        "settings": {"output_multiplier": 0.7, "final_logit_softcapping": 2.0},
    },
    "DFlash2 of speculators": {"kind": "dflash2", "layout": "speculators"},
}
_SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 6}


class Block:
    def __init__(self, target, kind, layout="z-lab", outputs=(0, 2), gemma=False, size=8, settings=None):
        """`target` is a model of transformers, of whose layers it reads the `outputs`."""
        self.target, self.kind, self.layout, self.outputs, self.gemma = target, kind, layout, outputs, gemma
        self.size, self.settings, self.hidden = size, settings or {}, target.config.hidden_size
        self.root_predicts = layout == "deepspec"
        self.slots = size - (not self.root_predicts)
        random, vocab_size = torch.Generator().manual_seed(3), target.config.vocab_size
        shuffled = torch.randperm(vocab_size, generator=random)
        reduced = layout == "speculators" and kind != "dflash2"
        self.tokens = shuffled[:LISTED].sort().values if reduced else torch.arange(vocab_size)
        self.weights = {}
        for name, shape in self._shapes(vocab_size).items():
            normal, uniform = torch.randn(shape, generator=random), torch.rand(shape, generator=random)
            values = (
                normal * shape[1] ** -0.5 if len(shape) == 2 else uniform - 0.5 if "bias" in name else 0.5 + uniform
            )
            self.weights[name] = (3 * values if "markov_w" in name or "codebook" in name else values).half().float()
        if layout != "z-lab":  # their trainers save copies
            self.weights["embed_tokens.weight"] = target.model.embed_tokens.weight.detach().clone()
            self.weights["lm_head.weight"] = target.lm_head.weight.detach()[self.tokens]

    def _shapes(self, vocab_size):
        hidden, queries, keys = self.hidden, HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
        projections = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        layer = {f"self_attn.{name}_proj.weight": shape for name, shape in projections.items()}
        if self.settings.get("attention_bias"):
            layer |= {name.replace("weight", "bias"): shape[:1] for name, shape in layer.items()}
        layer |= {f"self_attn.{name}_norm.weight": (HEAD_DIM,) for name in "qk"}
        layer |= {f"mlp.{name}_proj.weight": (96, hidden) for name in ("gate", "up")}
        layer["mlp.down_proj.weight"] = hidden, 96
        norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * self.gemma]
        layer |= {f"{name}_layernorm.weight": (hidden,) for name in norms}
        if self.gemma:
            layer["layer_scalar"] = (1,)
            del layer["self_attn.v_proj.weight"]
        shapes = {"fc.weight": (hidden, len(self.outputs) * hidden), "hidden_norm.weight": (hidden,)}
        shapes["norm.weight"] = (hidden,)
        if self.kind == "dspark":
            shapes["markov_head.markov_w1.weight"] = vocab_size, RANK
            shapes["markov_head.markov_w2.weight"] = len(self.tokens), RANK
            shapes |= {"confidence_head.proj.weight": (1, hidden + RANK), "confidence_head.proj.bias": (1,)}
        if self.kind == "dflash2":
            shapes |= {
                f"candidate_selector.{name}_codebook": (vocab_size, RANK) for name in ("predecessor", "successor")
            }
            shapes["candidate_selector.hidden_projection.weight"] = RANK, hidden
            for name in "attention_conv", "mlp_conv":
                layer |= {
                    f"{name}.base_kernel": (2, 2, hidden),
                    f"{name}.kernel_projection.weight": (hidden // 2, hidden),
                }
        return shapes | {f"layers.{number}.{name}": shape for number in (0, 1) for name, shape in layer.items()}

    def config(self):
        target = self.target.config
        layers = {"model_type": "qwen3", "hidden_size": self.hidden, "vocab_size": target.vocab_size}
        layers |= {"intermediate_size": 96, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        layers |= {"head_dim": HEAD_DIM, "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
        layers |= {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "rope_theta": 700.0, **self.settings}
        own = {"mask_token_id": MASK} | (_SELECTOR if self.kind == "dflash2" else {})
        if self.gemma:
            rope = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 700.0}
            layers |= {
                "model_type": "gemma4_text",
                "attention_k_eq_v": True,
                "global_head_dim": HEAD_DIM,
                "head_dim": 8,
            }
            layers |= {"num_global_key_value_heads": KV_HEADS, "rope_parameters": {"full_attention": rope}}
        title = {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[self.kind]
        if self.layout == "speculators":
            own |= {"aux_hidden_state_layer_ids": [layer + 1 for layer in self.outputs], "block_size": self.size}
            own |= {"speculators_model_type": self.kind, "draft_vocab_size": len(self.tokens)}
            return {"architectures": [f"{title}DraftModel"], "transformer_layer_config": layers, **own}
        own["target_layer_ids"] = list(self.outputs)
        layers |= {"block_size": self.size, "num_target_layers": target.num_hidden_layers}
        if self.layout == "deepspec":
            own["markov_rank"] = RANK * (self.kind == "dspark")
            return {"architectures": ["Gemma4DSparkModel" if self.gemma else "Qwen3DSparkModel"], **layers, **own}
        return {"architectures": [f"{title}DraftModel"], "dflash_config": own, **layers}

    def saved(self, folder):
        folder.mkdir(parents=True)
        tensors = dict(self.weights)
        if len(self.tokens) < (vocab_size := self.target.config.vocab_size):
            listed = torch.zeros(vocab_size, dtype=torch.bool).index_fill(0, self.tokens, True)
            tensors |= {"d2t": self.tokens - torch.arange(LISTED), "t2d": listed}
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config()))
        return folder

    def gguf(self, path, kind="F32"):
        """With the names and keys that llama.cpp's converter gives the plain layouts."""
        header = {"block_count": 2, "context_length": 2048, "embedding_length": self.hidden, "feed_forward_length": 96}
        header |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS, "attention.key_length": HEAD_DIM}
        header |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 700.0, "block_size": self.size}
        header |= {"target_layers": [layer + 1 for layer in self.outputs], "sample_from_anchor": self.root_predicts}
        header |= _SELECTOR if self.kind == "dflash2" else {}
        if window := self.settings.get("sliding_window"):
            header |= {"attention.sliding_window": window, "attention.sliding_window_pattern": [True, False]}
        tensors = {}
        for name, values in self.weights.items():
            layer, part = name.split(".", 2)[1:] if name.startswith("layers.") else ("", name)
            stem, ending = (part.removesuffix(".weight"), ".weight") if "bias" not in part else (part[:-5], ".bias")
            tensors[f"blk.{layer}." * bool(layer) + _GGUF_NAMES[stem] + ending * ("base" not in stem)] = values.numpy()
        if len(self.tokens) < self.target.config.vocab_size:
            tensors["d2t"] = self.tokens.numpy()
        return write_drafter(path, "dflash", header, tensors, kind, mask_token_id=MASK)

    @torch.no_grad()
    def probabilities(self, text, path, slots=None):
        """Of the token after the draft tokens `path`."""
        weights, settings = self.weights, self.settings
        state = self._block(text, (slots or self.slots) + (not self.root_predicts))[
            len(path) + (not self.root_predicts)
        ]
        logits = (
            weights.get("lm_head.weight", self.target.lm_head.weight) @ state * settings.get("output_multiplier", 1)
        )
        if cap := settings.get("final_logit_softcapping"):
            logits = cap * torch.tanh(logits / cap)
        previous = (text + path)[-1]
        if self.kind == "dspark":
            logits += weights["markov_head.markov_w2.weight"] @ weights["markov_head.markov_w1.weight"][previous]
        if self.kind == "dflash2":
            before, after = (weights[f"candidate_selector.{name}_codebook"] for name in ("predecessor", "successor"))
            added = after @ (before[previous] * (weights["candidate_selector.hidden_projection.weight"] @ state))
            logits = torch.where(
                logits >= logits.topk(_SELECTOR["selector_top_k"]).values[-1], logits + added, -torch.inf
            )
        return torch.zeros(self.target.config.vocab_size).index_copy(0, self.tokens, logits.softmax(0)).numpy()

    def _block(self, text, rows):
        outputs, layers = {}, self.target.model.layers
        hooks = [
            layers[at].register_forward_hook(lambda _, __, out, at=at: outputs.update({at: out})) for at in self.outputs
        ]
        self.target(torch.tensor([text[:-1]]))
        for hook in hooks:
            hook.remove()
        context = self._norm("hidden_norm", self._linear("fc", torch.cat([outputs[at][0] for at in self.outputs], 1)))
        hidden = self.target.model.embed_tokens(torch.tensor([text[-1]] + [MASK] * (rows - 1)))
        for layer in 0, 1:
            within = f"layers.{layer}."
            normed = self._norm(f"{within}input_layernorm", hidden)
            added = self._convolved(f"{within}attention_conv", normed, lambda rows: self._attend(layer, context, rows))  # noqa: B023
            hidden = hidden + (self._norm(f"{within}post_attention_layernorm", added) if self.gemma else added)
            normed = self._norm(f"{within}{'pre_feedforward' if self.gemma else 'post_attention'}_layernorm", hidden)
            added = self._convolved(f"{within}mlp_conv", normed, lambda rows: self._mlp(f"{within}mlp.", rows))  # noqa: B023
            hidden = hidden + (self._norm(f"{within}post_feedforward_layernorm", added) if self.gemma else added)
            hidden = hidden * self.weights.get(f"{within}layer_scalar", 1)
        return self._norm("norm", hidden)

    def _linear(self, name, rows):
        return functional.linear(rows, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, rows):
        return functional.rms_norm(rows, rows.shape[-1:], self.weights.get(f"{name}.weight"), 1e-5)

    def _mlp(self, within, rows):
        gate = self._linear(f"{within}gate_proj", rows)
        gate = functional.gelu(gate, approximate="tanh") if self.gemma else functional.silu(gate)
        return self._linear(f"{within}down_proj", gate * self._linear(f"{within}up_proj", rows))

    def _convolved(self, name, rows, sublayer):
        if self.kind != "dflash2":
            return sublayer(rows)
        computed = self._linear(f"{name}.kernel_projection", rows).unflatten(1, (2, 2, -1)).repeat_interleave(8, 3)
        kernels = computed + self.weights[f"{name}.base_kernel"]

        def convolution(side, values):
            return kernels[:, side, 0] * values + kernels[:, side, 1] * functional.pad(values, (0, 0, 1, -1))

        return convolution(1, sublayer(convolution(0, rows)))

    def _attend(self, layer, context, rows):
        within, both = f"layers.{layer}.self_attn.", torch.cat([context, rows])
        places = torch.arange(len(both))
        queries, keys = (self._linear(f"{within}{name}_proj", both).unflatten(1, (-1, HEAD_DIM)) for name in "qk")
        values = self._norm("none", keys) if self.gemma else self._linear(f"{within}v_proj", both).view_as(keys)
        queries = self._rotated(self._norm(f"{within}q_norm", queries), places)[len(context) :]
        keys = self._rotated(self._norm(f"{within}k_norm", keys), places)
        behind = places[len(context) :, None] - places
        slides = self.settings.get("layer_types", [None] * 2)[layer] == "sliding_attention"
        seen = (behind < (self.settings["sliding_window"] if slides else len(both))) & (
            (behind >= 0) | (not self.settings.get("is_causal", slides))
        )
        attended = functional.scaled_dot_product_attention(
            *(heads.transpose(0, 1)[None] for heads in (queries, keys, values)),
            seen,
            scale=1 if self.gemma else None,
            enable_gqa=True,
        )
        return self._linear(f"{within}o_proj", attended[0].transpose(0, 1).flatten(1))

    def _rotated(self, heads, places):
        pairs = torch.arange(HEAD_DIM // 2)
        angles = (places[:, None] * 700.0 ** (-2 * pairs / HEAD_DIM) * (pairs < HEAD_DIM // (4 if self.gemma else 2)))[
            :, None
        ]
        halves = self.settings.get("rope_is_neox_style", True)
        x, y = heads.chunk(2, 2) if halves else (heads[..., ::2], heads[..., 1::2])
        return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()], 2)


_GGUF_NAMES = {
    **{"fc": "fc", "hidden_norm": "enc.output_norm", "norm": "output_norm"},
    **{"embed_tokens": "token_embd", "lm_head": "output", "confidence_head.proj": "conf_proj"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"},
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"markov_head.markov_w{number}": f"markov_w{number}" for number in (1, 2)},
    **{f"candidate_selector.{part}_codebook": f"selector_{part}" for part in ("predecessor", "successor")},
    "candidate_selector.hidden_projection": "selector_hidden",
    **{"attention_conv.base_kernel": "attn_conv_base", "attention_conv.kernel_projection": "attn_conv_proj"},
    **{"mlp_conv.base_kernel": "ffn_conv_base", "mlp_conv.kernel_projection": "ffn_conv_proj"},
}


def write_drafter(path, architecture, header, tensors, kind="F32", **vocabulary):
    """`kind` is the type of the matrices whose rows are whole blocks, or a function of their names."""
    writer = gguf.GGUFWriter(path, architecture)
    settings = {f"{architecture}.{key}": value for key, value in header.items()}
    for key, value in (
        settings | {f"tokenizer.ggml.{k}": v for k, v in (byte_vocabulary() | vocabulary).items()}
    ).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            stored = gguf.GGMLQuantizationType[kind if isinstance(kind, str) else kind(name)]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
        else:
            writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
