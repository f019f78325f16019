"""EAGLE-3 and EAGLE-3.1 heads: in the layouts of their authors and of `speculators`, or as a GGUF file."""

from dataclasses import replace
from typing import Any

import numpy as np

from forerun.checkpoint import views
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import ModelIdentity
from forerun.heads.published.base import SPECULATORS_LAYER, PublishedDrafter
from forerun.heads.spec import HeadWeights, Intake, Spec
from forerun.heads.vocabulary import COMMON_TOKENS
from forerun.models import llama
from forerun.models.gguf_config import layers_from_gguf
from forerun.models.json_config import parse_config

_NAMES = {
    "block.0.input_layernorm.weight": "tokens.scale",
    "block.0.hidden_norm.": "entry.norm.",
    "input_norm.weight": "states.scale",
    "d2t.": None,
}
_GGUF_NAMES = {"attn_norm_2": "hidden_norm", "enc.output_norm": "input_norm"}
_GGUF_FAMILY = replace(llama.FAMILY, gguf=replace(llama.FAMILY.gguf, names=_GGUF_NAMES))
_GGUF_KEYS = ("target_layers", "target_hidden_size", "norm_before_residual", "norm_before_fc")
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class EagleHeads(PublishedDrafter):
    architecture = "eagle3"

    def __init__(self, files: ModelFiles, settings: Metadata) -> None:
        super().__init__(files, Metadata({**settings.within("eagle_config").values, **settings.values}, settings.where))
        if files.gguf:
            self._config = layers_from_gguf(_GGUF_FAMILY, settings, self.stored, self.gguf_vocab_size, _GGUF_KEYS)
        else:
            layer = settings.within(SPECULATORS_LAYER) if settings.get(SPECULATORS_LAYER) else settings
            self._config = parse_config({"num_hidden_layers": 1, **layer.values, "tie_word_embeddings": False})
        if len(self._config.layers) != 1:
            raise self.refusal("must have exactly one layer")
        if self.settings.get("parallel_drafting"):
            raise self.refusal("uses parallel_drafting, which is not supported")
        if self.settings.get("fc_norm") and self.settings.get("norm_before_fc"):
            raise self.refusal("uses fc_norm together with norm_before_fc, which is not supported")

    def weights_for(self, model: ModelIdentity) -> HeadWeights:
        own, target, settings = self._config, model.config, self.settings
        self.check_sizes(model, hidden := settings.size("target_hidden_size", own.hidden), own.vocab_size)
        tensors = self.named(own, {"midlayer.": "model.layers.0."})
        tokens = self.listed_tokens(model, tensors)
        short: dict[str, Any] = {"embedding.": None} if own.vocab_size < target.vocab_size else {}  # it lacks tokens
        tensors = tensors.renamed(_NAMES | short)
        if own.hidden != target.hidden and not {"embedding.weight", "lm_head.weight"} <= tensors.by_name.keys():
            raise self.refusal("differs from the model in width, and lacks its own embedding or head")
        taps, reads_last = self.taps(model, self._inputs(len(target.layers)))
        state_part = hidden * (len(taps) + reads_last) if settings.get("norm_before_fc") else 0
        if settings.get("fc_norm"):
            state_part, tensors = hidden, _with_joined_norms(tensors, len(taps) + reads_last, hidden)
        spec = Spec(
            name="EAGLE-3 heads",
            block=replace(own, max_context=target.max_context).mtp(),
            model_width=hidden,
            taps=taps,
            reads_last_state=reads_last,
            state_part=state_part,
            fuses=True,
            scaled=("tokens", "states") if state_part else ("tokens",),
            input_epsilon=own.epsilon,
            embeds=True,
            entry=Intake.BESIDE,
            normed_residual=bool(settings.get("norm_before_residual")),
            carries_output=bool(settings.get("norm_output")),
        )
        if tokens is None:
            count = own.vocab_size if "lm_head.weight" in tensors.by_name else COMMON_TOKENS
            tokens = np.arange(min(count, target.vocab_size), dtype=np.int32)
        return HeadWeights(spec, tensors, tokens, "q4", self.stored_as)

    def _inputs(self, layers: int) -> list[int]:
        """The layers whose input they read. Published ids name either those, or the layers whose output it is."""
        settings = self.settings
        key = next((key for key in (_LAYER_IDS, "target_layers", "target_layer_ids") if settings.get(key)), None)
        if not key:
            return [2, layers // 2, layers - 3]
        ids = settings.items(key, int)
        # The usual first state is the input of layer 2, so a list that starts with 1 names outputs.
        outputs = key == "target_layer_ids" or (ids[0] == 1 and not settings.get(SPECULATORS_LAYER))
        return [layer + outputs for layer in ids]


def _with_joined_norms(tensors: Tensors, count: int, width: int) -> Tensors:
    names = [f"fc_norm.{state}.weight" for state in range(count)]
    gains = views.of_values("fc_norm", np.concatenate([tensors.vector(name, width) for name in names]))
    return Tensors(tensors.files, {**tensors.renamed(dict.fromkeys(names)).by_name, "states.scale": gains})
