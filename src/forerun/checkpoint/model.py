"""Everything that a model's files say, short of its tokenizer."""

from pathlib import Path

from forerun.checkpoint.config import parse_config
from forerun.checkpoint.files import ModelFiles
from forerun.checkpoint.tensors import Tensors


class Checkpoint:
    def __init__(self, model: str | Path) -> None:
        self.files = ModelFiles(model)
        config = self.files.read_json("config.json")
        self.config = parse_config(config)  # before gigabytes are downloaded
        self.files.require("tokenizer.json")
        self.tensors = Tensors(self.files)
        self.end_ids: set[int] = set()
        for settings in config, self.files.read_json("generation_config.json", required=False):
            ids = settings.get("eos_token_id")
            self.end_ids.update(token for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int))
