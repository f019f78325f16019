"""Random EAGLE-3 heads in the published layouts, and their arithmetic on transformers' own parts."""

import json

import gguf
import torch
from safetensors.torch import save_file
from support.blocks import write_drafter
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

LAYOUTS = {
    "authors": {},
    "speculators": {"speculators": True, "norm_before_residual": True, "embedding": True},
    "own layers": {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [3, 0, 1]},
    "shared head": {"head": False},
    "EAGLE-3.1": {"speculators": True, "fc_norm": True, "norm_output": True},
    "ids of outputs": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "inputs": [2, 3, 4]},
    "ids of speculators": {"speculators": True, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
    "the last output": {"norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [2, 4, 6]},
}


class Eagle(torch.nn.Module):
    def __init__(self, target, speculators=False, embedding=False, head=True, inputs=None, **settings):
        """`target` is a model of transformers. `inputs` are the layers that they read, if not the settings' ids."""
        super().__init__()
        torch.manual_seed(2)
        hidden, size, self.target = target.config.hidden_size, target.config.vocab_size, [target]
        self.layer_settings = {"model_type": "llama", "hidden_size": hidden, "vocab_size": size, "head_dim": 32}
        self.layer_settings |= {"intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
        self.layer_settings |= {"num_hidden_layers": 1, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
        self.layer_settings |= {"rope_theta": 700.0, "hidden_act": "silu"}
        config = LlamaConfig(**self.layer_settings, attn_implementation="eager")
        self.speculators, self.settings = speculators, settings | {"draft_vocab_size": 200 if head else size}
        self.midlayer, self.rotary = llama.LlamaDecoderLayer(config, 0), [llama.LlamaRotaryEmbedding(config)]
        for name, outputs in ("q_proj", 128), ("k_proj", 64), ("v_proj", 64):
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * hidden, outputs, bias=False))
        self.midlayer.hidden_norm, self.norm = llama.LlamaRMSNorm(hidden, 1e-5), llama.LlamaRMSNorm(hidden, 1e-5)
        self.input_norm = llama.LlamaRMSNorm(3 * hidden, 1e-5) if settings.get("norm_before_fc") else None
        norms = (llama.LlamaRMSNorm(hidden, 1e-5) for _ in range(3))
        self.fc_norm = torch.nn.ModuleList(norms) if settings.get("fc_norm") else None
        layers = target.config.num_hidden_layers
        self.inputs = inputs or settings.get("eagle_aux_hidden_state_layer_ids", [2, layers // 2, layers - 3])
        self.fc = torch.nn.Linear(3 * hidden, hidden, bias=False)
        self.embed_tokens = torch.nn.Embedding(size, hidden) if embedding else None
        self.lm_head = torch.nn.Linear(hidden, 200, bias=False) if head else None
        self.tokens = torch.randperm(size)[:200].sort().values if head else torch.arange(size)
        for weight in self.requires_grad_(False).parameters():
            weight[:] = (
                torch.randn_like(weight) * weight.shape[1] ** -0.5
                if weight.dim() == 2
                else 0.5 + torch.rand_like(weight)
            ).half()

    def saved(self, folder):
        folder.mkdir()
        layer = "layers.0" if self.speculators else "midlayer"
        tensors = {name.replace("midlayer", layer): weight.half() for name, weight in self.state_dict().items()}
        if self.lm_head:
            listed = torch.zeros(self.layer_settings["vocab_size"], dtype=torch.bool).index_fill(0, self.tokens, True)
            tensors |= {"d2t": self.tokens - torch.arange(200), "t2d": listed}
        save_file(tensors, folder / "model.safetensors")
        config = {"architectures": ["LlamaForCausalLM"], **self.layer_settings}
        if self.speculators:
            config = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": self.layer_settings}
        (folder / "config.json").write_text(json.dumps(config | self.settings))
        return folder

    def gguf(self, path):
        """With the names and keys that llama.cpp's converter gives them."""
        hidden, settings = self.layer_settings["hidden_size"], self.settings
        header = {"block_count": 1, "context_length": 2048, "embedding_length": hidden, "feed_forward_length": 160}
        header |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32}
        header |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 700.0, "target_hidden_size": hidden}
        header |= {key: bool(settings.get(key)) for key in ("norm_before_residual", "norm_before_fc")}
        header["target_layers"] = settings.get("eagle_aux_hidden_state_layer_ids", self.inputs)
        names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {"d2t": self.tokens.numpy()}
        own = {"fc": "fc", "input_norm": "enc.output_norm", "midlayer.hidden_norm": "blk.0.attn_norm_2"}
        for name, values in self.state_dict().items():
            stem = name.removesuffix(".weight")
            if stem.endswith(("q_proj", "k_proj")):  # for a RoPE that rotates neighbours
                values = values.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
            usual = names.get_name(stem) or names.get_name(f"model.{stem}".replace("midlayer", "layers.0"))
            tensors[f"{own.get(stem, usual)}.weight"] = values.numpy()
        return write_drafter(path, "eagle3", header, tensors)

    @torch.no_grad()
    def probabilities(self, text, path):
        """Of the token after the draft tokens `path`."""
        [target], last = self.target, []
        with target.model.norm.register_forward_pre_hook(lambda _, unnormed: last.extend(unnormed)):
            inputs = [*target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[:-1], *last]
        norms = self.fc_norm or [torch.nn.Identity()] * 3
        tapped = torch.cat([norm(inputs[layer]) for norm, layer in zip(norms, self.inputs, strict=True)], 2)
        states = self.fc(self.input_norm(tapped) if self.input_norm else tapped)
        for depth in range(len(path) + 1):
            output = self._layer(
                (self.embed_tokens or target.model.embed_tokens)(torch.tensor([text[1:] + path[:depth]])), states
            )
            states = torch.cat([states, (self.norm(output) if self.settings.get("norm_output") else output)[:, -1:]], 1)
        ranked = (self.lm_head or target.lm_head)(self.norm(output[0, -1])).softmax(0)
        return torch.zeros(target.config.vocab_size).index_copy(0, self.tokens, ranked).numpy()

    def _layer(self, embedded, states):
        layer, count = self.midlayer, states.shape[1]
        joined = torch.cat([layer.input_layernorm(embedded), normed := layer.hidden_norm(states)], 2)
        turns, mask = self.rotary[0](states, torch.arange(count)[None]), torch.full((count, count), -torch.inf).triu(1)
        attended = layer.self_attn(joined, position_embeddings=turns, attention_mask=mask[None, None])[0]
        states = (normed if self.settings.get("norm_before_residual") else states) + attended
        return states + layer.mlp(layer.post_attention_layernorm(states))
