"""A random assistant for a tiny Gemma 4, run by transformers."""

import gguf
import numpy as np
import torch
import transformers
from support.blocks import write_drafter
from support.families import tiny_model

_KINDS = ["sliding_attention", "sliding_attention", "full_attention"]


def gemma4(**changes):
    """Its vocabulary divides into clusters of whole panels."""
    return tiny_model("gemma4_text", **{"vocab_size": 288, "vocab_size_per_layer_input": 288} | changes)


class Assistant:
    def __init__(self, target, clusters=False, **changes):
        torch.manual_seed(4)
        text = {"model_type": "gemma4_text", "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
        text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 32}
        text |= {"vocab_size": target.config.vocab_size, "layer_types": _KINDS, "sliding_window": 6}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "initializer_range": 0.2}
        config = transformers.Gemma4AssistantConfig(
            text_config=text | changes,
            backbone_hidden_size=target.config.hidden_size,
            use_ordered_embeddings=clusters,
            num_centroids=9,
            centroid_intermediate_top_k=3,
        )
        self.target, self.model = target, transformers.Gemma4AssistantForCausalLM(config).eval().requires_grad_(False)
        scalars = [scalar for name, scalar in self.model.named_buffers() if name.endswith("layer_scalar")]
        for weight in *self.model.parameters(), *scalars:
            weight[:] = torch.randn_like(weight) * 0.2 + (weight.dim() == 1)
        if clusters:
            self.model.masked_embedding.token_ordering[:] = torch.randperm(target.config.vocab_size)

    def saved(self, folder):
        self.model.save_pretrained(folder)
        return folder

    def gguf(self, path):
        """With the names and keys that llama.cpp's converter gives it."""
        header = {"block_count": 3, "nextn_predict_layers": 3, "attention.shared_kv_layers": 3, "context_length": 2048}
        header |= {"embedding_length": 32, "embedding_length_out": self.target.config.hidden_size}
        header |= {"feed_forward_length": 64, "attention.head_count": 2, "attention.head_count_kv": 2}
        header |= {"attention.key_length": 32, "attention.key_length_swa": 16, "attention.layer_norm_rms_epsilon": 1e-6}
        header |= {"attention.sliding_window": 6, "attention.sliding_window_pattern": [True, True, False]}
        header |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 3)
        tensors = {"rope_freqs.weight": np.where(np.arange(16) < 4, 1, 1e30).astype(np.float32)}
        for name, values in self.model.state_dict().items():
            stem = name.removesuffix(".weight")
            if name.startswith(("model.", "pre_", "post_")):
                tensors[f"{names.get_name(stem) or f'nextn.{stem}'}.weight"] = values.numpy()
        tokens = [f"t{token}" for token in range(self.target.config.vocab_size)]
        return write_drafter(path, "gemma4-assistant", header, tensors, tokens=tokens)

    @torch.no_grad()
    def probabilities(self, text, path):
        """Of the token after the draft tokens `path`."""
        body = self.target.model
        seen = body(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        state, shared = seen.last_hidden_state[:, -1:], dict(seen.shared_kv_states)
        # As in llama.cpp, the window counts the root's own position, for which there is no key yet.
        shared["sliding_attention"] = tuple(rows[:, :, -5:] for rows in shared["sliding_attention"])
        for token in text[-1], *path:
            joined = torch.cat([body.embed_tokens(torch.tensor([[token]])), state], 2)
            output = self.model(
                inputs_embeds=joined, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=shared
            )
            state, logits = output.last_hidden_state, output.logits[0, 0]
        if self.model.masked_embedding:  # it gives the tokens of the other clusters a floor
            logits = torch.where(logits > logits.min(), logits, -torch.inf)
        return logits.softmax(0).numpy()
