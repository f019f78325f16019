"""A model's config, tensors and end tokens, from either kind of file."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.files import ADAPTER_CONFIG, INDEX, WHOLE, ModelFiles
from forerun.checkpoint.findings import remembered
from forerun.checkpoint.float8 import check_quantisation, without_float8
from forerun.checkpoint.metadata import Metadata
from forerun.checkpoint.names import label_beside
from forerun.checkpoint.safetensors_file import read_safetensors, weight_files
from forerun.checkpoint.tensors import Tensors, rounded_to_bfloat16
from forerun.core.protocols import ModelIdentity
from forerun.errors import InputError, ModelError
from forerun.models import naming
from forerun.models.advice import gguf_advice, json_advice
from forerun.models.config import ModelConfig
from forerun.models.encoders import refuse_encoder
from forerun.models.family import ByName
from forerun.models.gguf_config import check_is_model, gguf_config
from forerun.models.json_config import parse_config, with_yarn_gain
from forerun.models.lora import Lora, holds_adapter
from forerun.models.registry import BY_GGUF_ARCHITECTURE

_MTP_FILE = "mtp.safetensors"  # which the index need not name
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _token_ids(value: object) -> set[int]:
    return {token for token in (value if isinstance(value, list) else [value]) if isinstance(token, int)}


def fingerprint_of(config: ModelConfig, tensor: Callable[[str], NDArray[np.float32]]) -> str:
    """Tells models apart by their shape and their norms' gains, which training moves and quantising leaves."""
    heads = config.attention.heads, config.attention.kv_heads, config.attention.head_dim
    digest = hashlib.sha256(repr((config.vocab_size, config.hidden, config.intermediate, *heads)).encode())
    for name in *(f"model.layers.{layer}.input_layernorm" for layer in range(len(config.layers))), "model.norm":
        digest.update(rounded_to_bfloat16(tensor(f"{name}.weight")).astype("<f2").tobytes())  # as models are often cast
    return digest.hexdigest()[:16]


def _adapter_of(files: ModelFiles, given: str | Path | None, refresh: bool) -> Lora | None:
    """The one that was given, or that comes with these files."""
    blob = files.ollama and files.ollama.adapter
    if given is not None and (blob or holds_adapter(files)):
        raise InputError(f"{files.name} has an adapter of its own, and only one can be applied")
    if (name := blob or given) is not None:
        return Lora(ModelFiles(name, "adapter", ADAPTER_CONFIG, refresh=refresh))
    return Lora(files) if holds_adapter(files) else None


class Checkpoint:
    """Weights are fetched last, so that a model is refused, if at all, before gigabytes are downloaded."""

    def __init__(
        self,
        model: str | Path | ModelFiles,
        revision: str | None = None,
        *,
        refresh: bool = False,
        lora: str | Path | None = None,
    ) -> None:
        # What was named may be an adapter, and then `files` are those of its model.
        self.named = model if isinstance(model, ModelFiles) else ModelFiles(model, revision=revision, refresh=refresh)
        refuse_encoder(self.named)
        self.lora, self.files = _adapter_of(self.named, lora, refresh), self.named
        if self.lora and self.lora.files is self.named and not any(map(self.named.has, (WHOLE, INDEX))):
            self.files = self.lora.base(refresh)
            if _adapter_of(self.files, None, refresh):
                raise self.lora.refusal(f"is for {self.files.name}, which has an adapter too; only one can be applied")
        self.end_ids: set[int] = set()  # beside the tokenizer's
        self.suppressed_at_first: set[int] = set()
        if file := self.files.gguf:
            check_is_model(file.settings)
            self.advice = gguf_advice(file.settings, self.files.ollama.parameters if self.files.ollama else {})
            self.suppressed = _token_ids(file.settings.get("tokenizer.ggml.suppress_tokens"))
            return
        self.settings = with_yarn_gain(self.files.read_json("config.json"))
        generation = self.files.read_json("generation_config.json", required=False)
        self.advice, self.suppressed = json_advice(generation), set()
        for settings in self.settings, generation:
            self.end_ids |= _token_ids(settings.get("eos_token_id"))
            self.suppressed |= _token_ids(settings.get("suppress_tokens"))
            self.suppressed_at_first |= _token_ids(settings.get("begin_suppress_tokens"))

    @cached_property
    def _own_config(self) -> ModelConfig:
        if file := self.files.gguf:
            return gguf_config(file.settings, file.tensors)
        check_quantisation(self.settings)
        return parse_config(self.settings)

    @cached_property
    def _own_tensors(self) -> Tensors:
        config = self._own_config  # refuses what cannot run, before the download
        if self.files.gguf:
            return naming.from_gguf(self._stored, config)
        tensors = naming.from_safetensors(naming.of_text_model(self._stored), config)
        if config.tied_head and HEAD in tensors.by_name:  # either of the two may be the one that was saved
            return Tensors(tensors.files, {EMBEDDING: tensors.by_name[HEAD], **tensors.by_name})
        return tensors

    @cached_property
    def _own_head_is_tied(self) -> bool:
        """As in transformers, a head that differs from the embedding is its own, whatever the config says."""
        tensors = self._own_tensors
        if not (self._own_config.tied_head and HEAD in tensors.by_name):
            return self._own_config.tied_head
        return remembered(self.files.label, tensors, "tied", lambda: tensors.are_equal(HEAD, EMBEDDING))

    @cached_property
    def _replaced(self) -> ByName:
        """The weights that the adapter holds whole."""
        replaced = self.lora.replacements(self._own_config) if self.lora else {}
        if self.lora and (new := replaced.get(EMBEDDING) or replaced.get(HEAD)) and self._own_head_is_tied:
            other = self._own_tensors.by_name.get(EMBEDDING, new) if self.lora.unties else new
            return {EMBEDDING: other, HEAD: other} | replaced
        return replaced

    @cached_property
    def config(self) -> ModelConfig:
        if (embedding := self._replaced.get(EMBEDDING)) and len(embedding.shape) == 2:  # it may have further tokens
            rows = Metadata({"rows": embedding.shape[0]}, f"{embedding.name}: its ").size("rows")
            return replace(self._own_config, vocab_size=rows)
        return self._own_config

    @cached_property
    def is_native(self) -> bool:
        """Whether it has a `config`."""
        with suppress(ModelError):
            return bool(self.config)
        return False

    @property
    def has_native_family(self) -> bool:
        return self.summary[0] in BY_GGUF_ARCHITECTURE

    @property
    def experts_used(self) -> tuple[int, int]:
        """Of a GGUF file: how many a token uses in a layer, and of how many."""
        assert self.files.gguf
        stated = self.files.gguf.settings.under(f"{self.summary[0]}.")
        used, count = stated.get("expert_used_count"), stated.get("expert_count")
        return (used, count) if isinstance(used, int) and isinstance(count, int) and 0 < used <= count else (1, 1)

    @cached_property
    def tensors(self) -> Tensors:
        own = self._own_tensors
        if not (self.lora and self._replaced):
            return own
        return Tensors([*own.files, *self.lora.stored.files], {**own.by_name, **self._replaced})

    @property
    def tied_head(self) -> bool:
        return self._own_head_is_tied and HEAD not in self._replaced

    @property
    def weights_label(self) -> str:
        """Of its converted weights. They hold nothing of an adapter, unless that replaces some."""
        return (
            label_beside(self.files.label, self.lora.files.label) if self.lora and self._replaced else self.files.label
        )

    @property
    def tokenizer_files(self) -> ModelFiles:
        """An adapter that is named as the model may bring its own tokens and template."""
        return self.named if self.named is not self.files and self.named.has("tokenizer.json") else self.files

    def remember(self) -> None:
        for files in self.files, *([self.lora.files] if self.lora else ()):
            files.remember()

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
        own = naming.mtp_from_safetensors(
            without_float8(read_safetensors([self.files.open(_MTP_FILE)]), self.settings), self.config
        )
        return Tensors([*own.files, *tensors.files], own.by_name)

    @cached_property
    def _stored(self) -> Tensors:
        if file := self.files.gguf:
            return file.tensors
        return without_float8(read_safetensors(weight_files(self.files)), self.settings)

    @property
    def summary(self) -> tuple[str, str, int]:
        """Its architecture, its kind of file, and the bytes of its weights, or 0 if transformers reads those."""
        if file := self.files.gguf:
            return file.settings.text("general.architecture"), "gguf", sum(one.size for one in file.tensors.files)
        files = self._stored.files if "_stored" in vars(self) else []
        return str(self.settings.get("model_type", "")), "safetensors", sum(one.size for one in files)

    @property
    def parameters(self) -> int:
        """0 if transformers reads the weights."""
        tensors = self._stored.by_name.values() if self.files.gguf or "_stored" in vars(self) else ()
        return sum(math.prod(tensor.shape) for tensor in tensors)

    @property
    def quantisation(self) -> str:
        """The name of a GGUF file's mix of types, if it has one."""
        return self.files.gguf.quantisation if self.files.gguf else ""

    @property
    def head_name(self) -> str:
        return "model.embed_tokens" if self.tied_head else "lm_head"

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.config, self.tensors.floats)

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(self.named.public_name, self.config, lambda: self.fingerprint, self.files)
