"""A folder of trained heads: heads.json and heads.safetensors. docs/heads.md describes the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from forerun import storage
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.safetensors_file import read_safetensors
from forerun.core.protocols import ModelIdentity
from forerun.errors import InputError, ModelError
from forerun.heads.design import Design
from forerun.heads.published.base import PublishedDrafter
from forerun.heads.published.finding import drafter_in
from forerun.heads.published.kinds import read_published
from forerun.heads.spec import HeadWeights, trained_spec
from forerun.models.checkpoint import Checkpoint
from forerun.ownership import CURVES, HEADS_CONFIG, HEADS_WEIGHTS, TRAINING_REPORT

VERSION = 3
CONFIG, WEIGHTS = "heads.json", "heads.safetensors"
REPORT, PLOT = "training.json", "curves.png"
FILES = {WEIGHTS: HEADS_WEIGHTS, CONFIG: HEADS_CONFIG, REPORT: TRAINING_REPORT, PLOT: CURVES}
VOCABULARY = "vocabulary"  # the tokens that the heads draft among, most frequent first
_FORMAT_2_NAMES = {  # of sprig's weights
    "embed.": "entry.mix.",
    "mlp_norm.": "block.0.post_attention_layernorm.",
    **{f"{name}.": f"block.0.mlp.{name}_proj." for name in ("gate", "up", "down")},
}


class TrainedHeads:
    """Found, and their config checked, before any model is loaded."""

    def __init__(self, source: str | Path, files: ModelFiles | None = None) -> None:
        self.name = str(source)
        self.files = files or ModelFiles(source, "heads", CONFIG)
        if not self.files.has(WEIGHTS):
            self.files.require(CONFIG)  # which a wrong folder is told that it lacks
        self.tensors = read_safetensors([self.files.open(WEIGHTS).whole()])
        self.config = config = self._own_config() or self.files.read_json(CONFIG)
        version, model, without = config.get("version"), config.get("model"), config.get("without")
        if isinstance(version, int) and version > VERSION:
            raise ModelError(f"the heads {source} have format {version}, which needs a newer Forerun")
        try:
            if version not in range(1, VERSION + 1) or not isinstance(model, dict) or not isinstance(without, list):
                raise InputError('it needs a "version", a "model" and a "without"')
            if version == VERSION and not isinstance(config.get("taps"), list):
                raise InputError('it needs a list of "taps"')
            taps = tuple(config["taps"]) if version == VERSION else None
            self.design = Design(
                config.get("architecture", ""), config.get("depth", 0), tuple(without), config.get("width", 0), taps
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

    def weights_for(self, model: ModelIdentity) -> HeadWeights:
        """Refuses another model than theirs."""
        if model.fingerprint() != self._fingerprint:
            raise ModelError(
                f"the heads {self.name} were trained for {self.model_name}, and {model.name} is "
                "another model; `forerun train` makes heads for it"
            )
        spec, tokens = trained_spec(self.design, model.config), self.tensors.integers(VOCABULARY)
        if not 0 < len(tokens) == len(np.unique(tokens)) or tokens.min() < 0 or tokens.max() >= model.config.vocab_size:
            raise ModelError(f"the vocabulary in {WEIGHTS} of {self.name} is damaged")
        if not all(type(layer) is int and 0 <= layer < len(model.config.layers) for layer in spec.taps):
            raise ModelError(f"{CONFIG} of {self.name} is damaged: the model lacks the layers {list(spec.taps)}")
        tensors = self.tensors.renamed({VOCABULARY: None} | (_FORMAT_2_NAMES if self.config["version"] == 2 else {}))
        return HeadWeights(spec, tensors, tokens.astype(np.int32), "q8" if spec.widens else "q4")


def read_heads(source: str | Path) -> TrainedHeads | PublishedDrafter:
    files = ModelFiles(source, "heads", CONFIG)
    if files.is_gguf:
        return drafter_in(files)
    return (not files.has(CONFIG) and read_published(files)) or TrainedHeads(source, files)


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
        "taps": trained_spec(design, checkpoint.config).taps,
        "private": private,
    }
    # The config comes last: a folder that has one is whole.
    tensors[VOCABULARY] = vocabulary.astype(np.int32)
    storage.publish(folder / WEIGHTS, HEADS_WEIGHTS, save(tensors), private=private)
    storage.publish(folder / CONFIG, HEADS_CONFIG, json.dumps(config, indent=2).encode() + b"\n", private=private)
