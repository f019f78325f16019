"""Models that give a text a vector, or a query and a document a score, and write nothing."""

from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.files import WHOLE, ModelFiles
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.checkpoint.source_file import SourceFile
from forerun.checkpoint.tensors import Tensors
from forerun.errors import ModelError

Task = Literal["completion", "embedding", "reranking"]
Floats = NDArray[np.float32]

_POOLED, _RANKED = (1, 2, 3), 4  # llama_pooling_type
_CLASSIFIER, _POOLER = "cls.output", "cls"
# The usual cross-encoders on the hub, by their width and layers. A file is matched with one by its weights.
_CROSS_ENCODERS = {(384, layers): f"cross-encoder/ms-marco-MiniLM-L{layers}-v2" for layers in (2, 4, 6, 12)}
_CROSS_ENCODERS[128, 2] = "cross-encoder/ms-marco-TinyBERT-L2-v2"


class EncoderError(ModelError):
    """A model that was to write text is one of these."""

    def __init__(self, message: str, files: ModelFiles) -> None:
        super().__init__(message)
        self.files = files


def task_of(files: ModelFiles) -> Task:
    if not (file := files.gguf):
        return "completion"
    pooling = file.settings.get(f"{file.settings.get('general.architecture')}.pooling_type")
    if pooling == _RANKED or not file.tensors.by_name.keys().isdisjoint([f"{_CLASSIFIER}.weight", f"{_POOLER}.weight"]):
        return "reranking"
    return "embedding" if pooling in _POOLED else "completion"


def refuse_encoder(files: ModelFiles) -> None:
    if (task := task_of(files)) != "completion":
        does = "makes embeddings" if task == "embedding" else "ranks documents"
        raise EncoderError(f"{files.name} {does}, and writes no text; `forerun serve` offers it", files)


class Classifier(NamedTuple):
    """BERT's two last layers. llama.cpp's converter leaves out the first, without which the order is another."""

    pooler: Floats
    pooler_bias: Floats
    weights: Floats
    bias: float

    def scores(self, first_states: Floats) -> Floats:
        pooled = np.tanh(np.einsum("th,oh->to", first_states, self.pooler) + self.pooler_bias)
        return np.asarray(np.einsum("to,o->t", pooled, self.weights) + self.bias, np.float32)


def lacks_pooler(files: ModelFiles) -> bool:
    assert files.gguf
    names = files.gguf.tensors.by_name
    is_bert = files.gguf.settings.get("general.architecture") == "bert"
    return is_bert and f"{_CLASSIFIER}.weight" in names and f"{_POOLER}.weight" not in names


def restored_classifier(files: ModelFiles) -> Classifier:
    """From the safetensors that the file was made of: those beside it, or else the hub's."""
    assert files.gguf
    stored, trouble = files.gguf.tensors, ""
    weights = stored.floats(f"{_CLASSIFIER}.weight").ravel()
    if files.has(WHOLE) and (found := _classifier_in(files.open(WHOLE), weights)):
        return found
    if name := _CROSS_ENCODERS.get((len(weights), files.gguf.settings.get("bert.block_count"))):
        try:
            if found := _classifier_in(ModelFiles(name).open(WHOLE).whole(), weights):
                return found
        except ModelError as error:
            trouble = f" ({error})"
    cause = f"{files.name} lacks BERT's pooler, which llama.cpp's converter leaves out, so its scores would be wrong"
    raise ModelError(f"{cause}; put the {WHOLE} that it was made of beside it{trouble}")


def _classifier_in(file: SourceFile, weights: Floats) -> Classifier | None:
    """None if it is another model's. `weights` may have been rounded to a few bits."""
    tensors: Tensors = read_safetensors([file]).renamed({"bert.": ""})
    width = len(weights)
    with suppress(ModelError):
        own = tensors.finite("classifier.weight", (1, width))[0]
        if np.linalg.norm(own - weights) < 0.15 * np.linalg.norm(own):
            pooler = tensors.finite("pooler.dense.weight", (width, width)), tensors.vector("pooler.dense.bias", width)
            return Classifier(*pooler, own, float(tensors.vector("classifier.bias", 1)[0]))
    return None
