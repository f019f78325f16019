"""A model's config, tensors and end tokens, from either kind of file."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.findings import remembered
from forerun.checkpoint.safetensors_file import read_safetensors, weight_files
from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import ModelIdentity
from forerun.errors import ModelError
from forerun.models import naming
from forerun.models.advice import gguf_advice, json_advice
from forerun.models.config import ModelConfig
from forerun.models.gguf_config import gguf_config
from forerun.models.json_config import parse_config, with_yarn_gain

_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_MTP_FILE = "mtp.safetensors"  # which the index need not name
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _token_ids(value: object) -> set[int]:
    return {token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)}


def _rounded_to_bfloat16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """A model is often cast to that. Ties go to the even. ml_dtypes would do it, but is very slow to import."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)


def fingerprint_of(config: ModelConfig, tensor: Callable[[str], NDArray[np.float32]]) -> str:
    """Tells models apart by their shape and their norms' gains, which training moves and quantising leaves."""
    shape = config.vocab_size, config.hidden, config.intermediate, config.heads, config.kv_heads, config.head_dim
    digest = hashlib.sha256(repr(shape).encode())
    for name in *(f"model.layers.{layer}.input_layernorm" for layer in range(config.layers)), "model.norm":
        digest.update(_rounded_to_bfloat16(tensor(f"{name}.weight")).astype("<f2").tobytes())
    return digest.hexdigest()[:16]


class Checkpoint:
    """Weights are fetched last, so that a model is refused, if at all, before gigabytes are downloaded."""

    def __init__(self, model: str | Path | ModelFiles, revision: str | None = None, *, refresh: bool = False) -> None:
        self.files = model if isinstance(model, ModelFiles) else ModelFiles(model, revision=revision, refresh=refresh)
        self.end_ids: set[int] = set()  # beside the tokenizer's
        self.suppressed_at_first: set[int] = set()
        if file := self.files.gguf:
            self.config = gguf_config(file.settings, file.tensors)
            self.tensors = naming.from_gguf(file.tensors, self.config)
            self.advice = gguf_advice(file.settings, self.files.ollama.parameters if self.files.ollama else {})
            self.suppressed = _token_ids(file.settings.get("tokenizer.ggml.suppress_tokens"))
            return
        if self.files.has(_ADAPTER_CONFIG) and any(map(self.files.has, _ADAPTER_WEIGHTS)):
            raise ModelError(
                f"{self.files.name} holds an adapter ({_ADAPTER_CONFIG}), which is not supported; "
                "merge it into the weights, or take it out to run the base model"
            )
        self.settings = with_yarn_gain(self.files.read_json("config.json"))
        generation = self.files.read_json("generation_config.json", required=False)
        self.advice, self.suppressed = json_advice(generation), set()
        for settings in self.settings, generation:
            self.end_ids |= _token_ids(settings.get("eos_token_id"))
            self.suppressed |= _token_ids(settings.get("suppress_tokens"))
            self.suppressed_at_first |= _token_ids(settings.get("begin_suppress_tokens"))

    @cached_property
    def config(self) -> ModelConfig:
        return parse_config(self.settings)

    @cached_property
    def tensors(self) -> Tensors:
        config = self.config  # refuses what cannot run, before the download
        tensors = naming.from_safetensors(self._stored, config)
        if config.tied_head and _HEAD in tensors.by_name:  # either of the two may be the one that was saved
            return Tensors(tensors.files, {_EMBEDDING: tensors.by_name[_HEAD], **tensors.by_name})
        return tensors

    @cached_property
    def tied_head(self) -> bool:
        """As in transformers, a head that differs from the embedding is its own, whatever the config says."""
        tensors = self.tensors
        if not (self.config.tied_head and _HEAD in tensors.by_name):
            return self.config.tied_head
        return remembered(self.files.label, tensors, "tied", lambda: tensors.are_equal(_HEAD, _EMBEDDING))

    @cached_property
    def mtp_tensors(self) -> Tensors:
        """There are none if the model has no MTP layer. Its config cannot tell: fine-tuning often drops the layer."""
        if not self.config.family.mtp:
            return Tensors([], {})
        if self.files.gguf:
            return naming.mtp_from_gguf(self._stored, self.config)
        tensors = naming.mtp_from_safetensors(self._stored, self.config)
        if tensors.by_name or not self.files.has(_MTP_FILE):
            return tensors
        own = naming.mtp_from_safetensors(read_safetensors([self.files.open(_MTP_FILE)]), self.config)
        return Tensors([*own.files, *tensors.files], own.by_name)

    @cached_property
    def _stored(self) -> Tensors:
        return self.files.gguf.tensors if self.files.gguf else read_safetensors(weight_files(self.files))

    @property
    def summary(self) -> tuple[str, str, int]:
        """Its architecture, its kind of file, and the bytes of its weights, or 0 if transformers reads those."""
        if file := self.files.gguf:
            return file.settings.text("general.architecture"), "gguf", sum(one.size for one in file.tensors.files)
        files = self._stored.files if "_stored" in vars(self) else []
        return str(self.settings.get("model_type", "")), "safetensors", sum(one.size for one in files)

    @property
    def head_name(self) -> str:
        return "model.embed_tokens" if self.tied_head else "lm_head"

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.config, self.tensors.floats)

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(self.files.public_name, self.config, lambda: self.fingerprint, self.files)
