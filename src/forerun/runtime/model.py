"""A model that is ready to run: its weights on a back end, and its tokenizer."""

import sys

from forerun.backends.choice import check_backend, load_backend
from forerun.checkpoint.model import Checkpoint
from forerun.config import LoadConfig
from forerun.text.tokenizer import Tokenizer


class Model:
    def __init__(self, config: LoadConfig) -> None:
        check_backend(config)
        self.checkpoint = checkpoint = Checkpoint(config.model)
        self.name, self.label = checkpoint.files.name, checkpoint.files.label
        self.public_name = checkpoint.files.public_name
        self.tokenizer = Tokenizer(checkpoint.files)
        self.backend = load_backend(config, checkpoint)
        self.end_ids = checkpoint.end_ids | self.tokenizer.end_ids
        checkpoint.files.remember()
        if config.progress:
            print(f"{self.backend.name} back end: {self.backend.summary}", file=sys.stderr, flush=True)
