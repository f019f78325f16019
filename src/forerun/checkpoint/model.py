"""Everything that a model's files say, short of its tokenizer."""

import hashlib
from functools import cached_property
from pathlib import Path

from forerun.checkpoint.config import parse_config
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.tensors import Tensors, weight_files


class Checkpoint:
    def __init__(self, model: str | Path) -> None:
        self.files = ModelFiles(model)
        config = self.files.read_json("config.json")
        self.config = parse_config(config)  # before gigabytes are downloaded
        self.files.require("tokenizer.json")
        self.tensors = Tensors(weight_files(self.files))
        self.head_name = "model.embed_tokens" if self.config.tied_head else "lm_head"
        self.end_ids: set[int] = set()
        for settings in config, self.files.read_json("generation_config.json", required=False):
            ids = settings.get("eos_token_id")
            self.end_ids.update(token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int))

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart by their shape and their norms' gains, which training moves and quantising leaves."""
        config = self.config
        shape = config.vocabulary, config.hidden, config.intermediate, config.heads, config.kv_heads, config.head_dim
        digest = hashlib.sha256(repr(shape).encode())
        for name in (f"model.layers.{layer}.input_layernorm" for layer in range(config.layers)):
            digest.update(self.tensors.rows(f"{name}.weight", 0, config.hidden).astype("<f2").tobytes())
        digest.update(self.tensors.rows("model.norm.weight", 0, config.hidden).astype("<f2").tobytes())
        return digest.hexdigest()[:16]
