"""A folder of trained heads: heads.json and heads.safetensors. docs/heads.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from forerun import storage
from forerun.checkpoint.files import CONFIG as MODEL_CONFIG
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.errors import InputError, ModelError
from forerun.heads.design import Design
from forerun.heads.eagle import EagleHeads, is_eagle
from forerun.models.checkpoint import Checkpoint
from forerun.models.config import ModelConfig
from forerun.ownership import CURVES, HEADS_CONFIG, HEADS_WEIGHTS, TRAINING_REPORT

VERSION = 2
CONFIG, WEIGHTS = "heads.json", "heads.safetensors"
REPORT, PLOT = "training.json", "curves.png"
FILES = {WEIGHTS: HEADS_WEIGHTS, CONFIG: HEADS_CONFIG, REPORT: TRAINING_REPORT, PLOT: CURVES}
VOCABULARY = "vocabulary"


class TrainedHeads:
    """Found, and their config checked, before any model is loaded."""

    def __init__(self, source: str | Path, files: ModelFiles | None = None) -> None:
        self.name = str(source)
        self._files = files or ModelFiles(source, "heads", CONFIG)
        if not self._files.has(WEIGHTS):
            self._files.require(CONFIG)  # which a wrong folder is told that it lacks
        self.tensors = read_safetensors([self._files.open(WEIGHTS).whole()])
        self.config = config = self._own_config() or self._files.read_json(CONFIG)
        version, model, without = config.get("version"), config.get("model"), config.get("without")
        if isinstance(version, int) and version > VERSION:
            raise ModelError(f"the heads {source} have format {version}, which needs a newer Forerun")
        try:
            if version not in (1, VERSION) or not isinstance(model, dict) or not isinstance(without, list):
                raise InputError('it needs a "version", a "model" and a "without"')
            self.design = Design(
                config.get("architecture", ""), config.get("depth", 0), tuple(without), config.get("width", 0)
            )
        except InputError as error:
            raise ModelError(f"{CONFIG} of {source} is damaged: {error}") from None
        self.architecture, self.private = self.design.architecture, bool(config.get("private"))
        self.model_name, self._fingerprint = model.get("name"), model.get("fingerprint")

    def _own_config(self) -> dict[str, Any]:
        """Installed weights carry their config, so that one rename replaces both."""
        try:
            return dict(json.loads(self.tensors.metadata.get(CONFIG, "{}")))
        except (ValueError, TypeError, RecursionError):
            raise ModelError(f"the config in {WEIGHTS} of {self.name} is damaged") from None

    def vocabulary_for(self, model: str, fingerprint: str, config: ModelConfig) -> NDArray[np.int32]:
        """The tokens that the heads draft among, most frequent first. Refuses another model than theirs."""
        if fingerprint != self._fingerprint:
            raise ModelError(
                f"the heads {self.name} were trained for {self.model_name}, and {model} is "
                "another model; `forerun train` makes heads for it"
            )
        tokens = self.tensors.integers(VOCABULARY)
        if not 0 < len(tokens) == len(np.unique(tokens)) or tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise ModelError(f"the vocabulary in {WEIGHTS} of {self.name} is damaged")
        self._files.remember()
        return tokens.astype(np.int32)


def read_heads(source: str | Path) -> TrainedHeads | EagleHeads:
    files = ModelFiles(source, "heads", CONFIG)
    if not files.has(CONFIG) and is_eagle(files.read_json(MODEL_CONFIG, required=False)):
        return EagleHeads(files)
    return TrainedHeads(source, files)


def write_heads(
    folder: Path,
    checkpoint: Checkpoint,
    design: Design,
    weights: Mapping[str, NDArray[np.floating]],
    vocabulary: NDArray[np.integer],
    private: bool = False,
) -> None:
    """`private` heads have learned from records, so their files are their owner's alone."""
    tensors: dict[str, NDArray[np.generic]] = {name: values.astype(np.float16) for name, values in weights.items()}
    config = {
        "version": VERSION,
        "model": {"name": checkpoint.files.public_name, "fingerprint": checkpoint.fingerprint},
        "architecture": design.architecture,
        "depth": design.depth,
        "without": design.without,
        "width": design.width,
        "private": private,
    }
    # The config comes last: a folder that has one is whole.
    tensors[VOCABULARY] = vocabulary.astype(np.int32)
    storage.publish(folder / WEIGHTS, HEADS_WEIGHTS, save(tensors), private=private)
    storage.publish(folder / CONFIG, HEADS_CONFIG, json.dumps(config, indent=2).encode() + b"\n", private=private)
