"""Tiny hybrids with an MTP layer, which transformers does not run: it is built from a fifth decoder layer."""

import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from support.families import saved, tiny_model
from support.gguf_models import write_gguf
from support.models import edit_json

_LAYERS = [*["linear_attention"] * 3, "full_attention", "full_attention"]
_GGUF_NAMES = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
_GGUF_NAMES["norm"] = "shared_head_norm"


class WithMtp:
    def __init__(self, family, **changes):
        self.model = tiny_model(family, num_hidden_layers=5, layer_types=_LAYERS, **changes)
        hidden = self.model.config.hidden_size
        self.own = {name: 0.2 * torch.randn((hidden, 2 * hidden) if name == "fc" else hidden) for name in _GGUF_NAMES}

    def saved(self, folder):
        tensors = load_file(saved(self.model, folder) / "model.safetensors")
        tensors = {name.replace("model.layers.4.", "mtp.layers.0."): values for name, values in tensors.items()}
        tensors = {name.replace("model.language_model.layers.4.", "mtp.layers.0."): tensors[name] for name in tensors}
        save_file(tensors | {f"mtp.{name}.weight": self.own[name] for name in self.own}, folder / "model.safetensors")
        edit_json(folder / "config.json", num_hidden_layers=4, layer_types=_LAYERS[:4], mtp_num_hidden_layers=1)
        return folder

    def gguf(self, path, keeps=lambda name: True):
        own = {
            f"blk.4.nextn.{_GGUF_NAMES[name]}.weight": (values.numpy() + (name != "fc"), Type.F32)
            for name, values in self.own.items()
        }
        key = f"qwen35{'moe' * ('moe' in self.model.config.model_type)}.nextn_predict_layers"

        def edit(tensors):
            tensors |= own
            for name in [name for name in tensors if not keeps(name)]:
                del tensors[name]

        return write_gguf(path, self.model, header={key: 1}, edit=edit)

    @torch.no_grad()
    def probabilities(self, text, path):
        """The layer's, after a text and then a path of draft tokens."""
        body = self.model.model
        last = body.norm(self.model(torch.tensor([text]), output_hidden_states=True).hidden_states[4][0])
        states = torch.cat([torch.zeros_like(last[:1]), last[:-1]])
        for depth in range(len(path) + 1):
            embedded = body.embed_tokens(torch.tensor(text + path[:depth]))
            halves = self._normed(embedded, "pre_fc_norm_embedding"), self._normed(states, "pre_fc_norm_hidden")
            joined = (torch.cat(halves, 1) @ self.own["fc"].T)[None]
            rotary = body.rotary_emb(joined, torch.arange(len(states)).expand(3, 1, -1))
            output = self._normed(body.layers[4](joined, position_embeddings=rotary)[0], "norm")
            states = torch.cat([states, output[-1:]])
        return self.model.lm_head(output[-1]).softmax(0).numpy()

    def _normed(self, rows, name):
        return torch.nn.functional.rms_norm(rows, rows.shape[1:], 1 + self.own[name], self.model.config.rms_norm_eps)
