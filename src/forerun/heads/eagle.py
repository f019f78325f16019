"""Published EAGLE-3 heads, in the layout of their authors or of the `speculators` library."""

from dataclasses import replace
from typing import Any

import numpy as np

from forerun.checkpoint.files import CONFIG, INDEX, WHOLE, ModelFiles
from forerun.checkpoint.safetensors_file import read_safetensors, weight_files
from forerun.core.protocols import ModelIdentity
from forerun.errors import ModelError
from forerun.heads.spec import HeadWeights, Intake, Spec
from forerun.heads.vocabulary import COMMON_TOKENS
from forerun.models.json_config import parse_config

_NAMES = {
    **{
        f"{layer}.{theirs}": ours
        for layer in ("midlayer", "layers.0")
        for theirs, ours in (
            ("input_layernorm.weight", "tokens.scale"),
            ("hidden_norm.", "entry.norm."),
            ("", "block.0."),
        )
    },
    "input_norm.weight": "states.scale",
    "fc.": "fuse.",
    "norm.": "out_norm.",
    "embed_tokens.": "embedding.",
}


def is_eagle(settings: dict[str, Any]) -> bool:
    return "draft_vocab_size" in settings or "eagle3" in str(settings.get("architectures", "")).lower()


class EagleHeads:
    architecture = "eagle3"

    def __init__(self, files: ModelFiles) -> None:
        self.name, self.files = files.name, files
        self._settings = settings = files.read_json(CONFIG)
        layer = settings.get("transformer_layer_config", settings)
        if not isinstance(layer, dict) or layer.get("num_hidden_layers", 1) != 1:
            raise ModelError(f"the EAGLE-3 heads {self.name} must have exactly one layer")
        for option in "fc_norm", "norm_output", "parallel_drafting":  # later variants, with other arithmetic
            if settings.get(option):
                raise ModelError(f"the EAGLE-3 heads {self.name} use {option}, which is not supported")
        self._config = parse_config({**layer, "num_hidden_layers": 1, "tie_word_embeddings": False})
        if not (files.has(WHOLE) or files.has(INDEX)) and files.has("pytorch_model.bin"):
            raise ModelError(
                f"{self.name} has its weights only as a pickle, which could run code; "
                "give a copy, or a revision's address, that has model.safetensors"
            )
        self._tensors = read_safetensors(weight_files(files)).renamed({"model.": ""}).renamed(_NAMES)

    def weights_for(self, model: ModelIdentity) -> HeadWeights:
        """They carry no fingerprint, so only sizes can tell another model from theirs."""
        own, target, has = self._config, model.config, self._tensors.by_name
        hidden = self._settings.get("target_hidden_size") or own.hidden
        if hidden != target.hidden or not 0.9 < own.vocab_size / target.vocab_size < 1.1:
            raise ModelError(
                f"the heads {self.name} are for a model of width {hidden} with {own.vocab_size} tokens, and "
                f"{model.name} has {target.hidden} and {target.vocab_size}"
            )
        unused = ["d2t", "t2d", *["embedding."] * (own.vocab_size < target.vocab_size)]  # it would lack some tokens
        tensors = self._tensors.renamed(dict.fromkeys(unused))
        if own.hidden != target.hidden and not {"embedding.weight", "lm_head.weight"} <= tensors.by_name.keys():
            raise ModelError(
                f"the heads {self.name} differ from the model in width, and lack their own embedding or head"
            )
        taps, norms_states = self._taps(target.layers), bool(self._setting("norm_before_fc"))
        spec = Spec(
            name="EAGLE-3 heads",
            block=replace(own, max_context=target.max_context).mtp(),
            model_width=hidden,
            taps=taps,
            reads_last_state=False,
            state_part=len(taps) * hidden * norms_states,
            fuses=True,
            scaled=("tokens", "states")[: 1 + norms_states],
            input_epsilon=own.epsilon,
            embeds=True,
            entry=Intake.BESIDE,
            normed_residual=bool(self._settings.get("norm_before_residual")),
        )
        if "d2t" in has:  # offsets from each row of their output layer to its token
            tokens = np.arange(len(offsets := self._tensors.integers("d2t"))) + offsets
        else:
            tokens = np.arange(min(own.vocab_size if "lm_head.weight" in has else COMMON_TOKENS, target.vocab_size))
        if not len(tokens) or tokens.min() < 0 or tokens.max() >= target.vocab_size:
            raise ModelError(f"d2t of the heads {self.name} names tokens that the model does not have")
        self.files.remember()
        return HeadWeights(spec, tensors, tokens.astype(np.int32), "q4", (self.files.label, "eagle3"))

    def _taps(self, layers: int) -> tuple[int, ...]:
        taps = self._setting("eagle_aux_hidden_state_layer_ids") or [2, layers // 2, layers - 3]
        if not isinstance(taps, list) or not all(type(layer) is int and 0 <= layer < layers for layer in taps):
            raise ModelError(f"the heads {self.name} read the layers {taps}, and the model has {layers}")
        return tuple(taps)

    def _setting(self, key: str) -> Any:
        inner = self._settings.get("eagle_config")
        return self._settings.get(key) or (inner.get(key) if isinstance(inner, dict) else None)
