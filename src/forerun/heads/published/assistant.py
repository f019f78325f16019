"""Gemma 4's assistant, as transformers saves it or as a GGUF file."""

from dataclasses import replace

import numpy as np

from forerun._native import PANEL
from forerun.checkpoint import views
from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import ModelIdentity
from forerun.heads.assistant import AssistantWeights, Clusters
from forerun.heads.published.base import PublishedDrafter
from forerun.models import gemma4
from forerun.models.config import ModelConfig
from forerun.models.gguf_config import layers_from_gguf
from forerun.models.json_config import parse_config

_NAMES = {
    **{f"{within}pre_projection.": "entry." for within in ("", "nextn.")},
    **{f"{within}post_projection.": "exit." for within in ("", "nextn.")},
    **dict.fromkeys(("masked_embedding.centroids.", "masked_embd_centroids."), "centroids."),
    **dict.fromkeys(("masked_embedding.token_ordering.", "masked_embd_ordering."), "ordering."),
}
_GGUF_KEYS = ("embedding_length_out", "nextn_predict_layers", "attention.shared_kv_layers")
_USED_CLUSTERS = 32


class AssistantFiles(PublishedDrafter):
    architecture = "assistant"

    def weights_for(self, model: ModelIdentity) -> AssistantWeights:
        own, target = self._layers(), model.config
        if target.family is not gemma4.FAMILY:
            raise self.refusal(f"is an assistant for Gemma 4, and {model.name} is of another family")
        width = self.settings.size("embedding_length_out" if self.files.gguf else "backbone_hidden_size")
        self.check_sizes(model, width, own.vocab_size)
        for sliding, wanted in own.attention_kinds.items():
            found = target.attention_kinds.get(sliding)
            if not found or (wanted.kv_heads, wanted.head_dim) != (found.kv_heads, found.head_dim):
                has = f"{found.kv_heads} of width {found.head_dim}" if found else "no such layer"
                raise self.refusal(
                    f"reads {wanted.kv_heads} key heads of width {wanted.head_dim} from the model's cache, "
                    f"and {model.name} has {has}"
                )
        block = replace(own, max_context=target.max_context).with_attention(
            lambda _, one: replace(one, window=one.window and target.window, projections="q")
        )
        tensors = self.named(block).renamed(_NAMES)
        by_name = dict(tensors.renamed({"embedding.": None, "ordering.": None}).by_name)
        if embedding := tensors.by_name.get("embedding.weight"):  # it serves only as the output layer
            by_name.setdefault("lm_head.weight", embedding)
        if clusters := self._clusters(tensors, own, target.vocab_size):
            Tensors([], by_name).dtype("lm_head.weight", (own.vocab_size, own.hidden))
            by_name["lm_head.weight"] = views.in_order(by_name["lm_head.weight"], clusters.tokens.ravel())
        else:
            by_name.pop("centroids.weight", None)
        return AssistantWeights(block, Tensors(tensors.files, by_name), clusters, self.stored_as)

    def _layers(self) -> ModelConfig:
        if self.files.gguf:
            settings = Metadata({**self.settings.values, **dict.fromkeys(_GGUF_KEYS)}, self.settings.where)
            return layers_from_gguf(gemma4.FAMILY, settings, self.stored, self.gguf_vocab_size)
        return parse_config({**self.settings.within("text_config").values, "num_kv_shared_layers": 0}, gemma4.FAMILY)

    def _clusters(self, tensors: Tensors, own: ModelConfig, vocab_size: int) -> Clusters | None:
        """llama.cpp's converter leaves them out. Without them, a shortlist is ranked."""
        centroids = tensors.by_name.get("centroids.weight")
        if not (centroids and centroids.shape and self.settings.get("use_ordered_embeddings", self.files.is_gguf)):
            return None
        order, count = tensors.integers("ordering.weight"), centroids.shape[0]
        if not np.array_equal(np.sort(order), np.arange(own.vocab_size)):
            raise self.refusal("has a token_ordering that does not hold each token once")
        if not count or len(order) % (count * PANEL) or len(order) > vocab_size:  # a product takes whole panels
            return None
        used = self.settings.size("centroid_intermediate_top_k", _USED_CLUSTERS)
        return Clusters(order.reshape(count, -1).astype(np.int32), min(used, count))
