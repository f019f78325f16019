"""What the importers share."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.files import CONFIG, INDEX, WHOLE, ModelFiles
from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.safetensors_file import read_safetensors, weight_files
from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import ModelIdentity
from forerun.errors import ModelError
from forerun.heads.assistant import AssistantWeights
from forerun.heads.block import BlockWeights
from forerun.heads.spec import HeadWeights
from forerun.models import naming
from forerun.models.config import ModelConfig

Weights = HeadWeights | BlockWeights | AssistantWeights
_NAMES = {"model.layers.": "block.", "model.norm.": "out_norm.", "model.embed_tokens.": "embedding.", "fc.": "fuse."}
SPECULATORS_LAYER = "transformer_layer_config"  # a key that only the layout of `speculators` has
_PADDING = 0.1  # the share by which two sizes of one vocabulary may differ


def settings_of(files: ModelFiles) -> Metadata:
    """config.json, or the keys of a GGUF file's architecture."""
    if file := files.gguf:
        return file.settings.under(f"{file.settings.text('general.architecture')}.")
    return Metadata(files.read_json(CONFIG, required=False), f"{CONFIG} of {files.name}: ")


class PublishedDrafter(ABC):
    """Only its headers are read until it is loaded, so one that does not fit is never downloaded."""

    architecture: str  # as the option `drafter` names it

    def __init__(self, files: ModelFiles, settings: Metadata) -> None:
        self.name, self.files, self.settings = files.name, files, settings
        if not (files.gguf or files.has(WHOLE) or files.has(INDEX)) and files.has("pytorch_model.bin"):
            raise self.refusal(
                "has its weights only as a pickle, which could run code; "
                "give a copy, or a revision's address, that has model.safetensors"
            )

    @abstractmethod
    def weights_for(self, model: ModelIdentity) -> Weights:
        """It carries no fingerprint, so only sizes can tell another model from its own."""

    @property
    def stored_as(self) -> tuple[str, str]:
        return self.files.label, self.architecture

    def refusal(self, cause: str) -> ModelError:
        return ModelError(f"the drafter {self.name} {cause}")

    @cached_property
    def stored(self) -> Tensors:
        return self.files.gguf.tensors if self.files.gguf else read_safetensors(weight_files(self.files))

    def named(self, config: ModelConfig, first_names: dict[str, str] = {}) -> Tensors:  # noqa: B006
        """Its tensors under the names that all kinds share. `first_names` undo an oddity of safetensors."""
        if self.files.gguf:
            return naming.from_gguf(self.stored, config).renamed(_NAMES)
        within = {name: f"model.{name}" for name in ("layers.", "norm.", "embed_tokens.")}
        tensors = self.stored.renamed({"model.": "", "t2d": None}).renamed({**first_names, **within})
        return naming.from_safetensors(tensors, config).renamed(_NAMES)

    def check_sizes(self, model: ModelIdentity, hidden: int, vocab_size: int) -> None:
        target = model.config
        if hidden != target.hidden or abs(vocab_size / target.vocab_size - 1) > _PADDING:
            raise self.refusal(
                f"is for a model of width {hidden} with {vocab_size} tokens, and "
                f"{model.name} has {target.hidden} and {target.vocab_size}"
            )

    def taps(self, model: ModelIdentity, inputs: list[Any]) -> tuple[tuple[int, ...], bool]:
        """From the layers whose input it reads. The last may lie past the end: then it reads the last output too."""
        layers = len(model.config.layers)
        reads_last = inputs[-1:] == [layers]
        taps = tuple(inputs[: len(inputs) - reads_last])
        if not inputs or not all(0 <= layer < layers for layer in taps):
            raise self.refusal(f"reads the inputs of the layers {inputs}, and {model.name} has {layers}")
        if (trained_for := self.settings.get("num_target_layers", layers)) != layers:
            raise self.refusal(f"is for a model of {trained_for} layers, and {model.name} has {layers}")
        return taps, reads_last

    def listed_tokens(self, model: ModelIdentity, tensors: Tensors) -> NDArray[np.int32] | None:
        """The token of each row of its output layer, if that has only some. Safetensors hold offsets from the rows."""
        if "d2t.weight" not in tensors.by_name:
            return None
        tokens = tensors.integers("d2t.weight").astype(np.int64)
        tokens += 0 if self.files.gguf else np.arange(len(tokens))
        if not len(tokens) or tokens.min() < 0 or tokens.max() >= model.config.vocab_size:
            raise self.refusal("names tokens in d2t that the model does not have")
        if "lm_head.weight" not in tensors.by_name:
            raise self.refusal("has d2t, and lacks the lm_head that it belongs to")
        return tokens.astype(np.int32)

    @property
    def gguf_vocab_size(self) -> int:
        assert self.files.gguf
        return len(self.files.gguf.settings.items("tokenizer.ggml.tokens", str))
