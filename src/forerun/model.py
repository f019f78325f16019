"""A model that is ready to run: its weights on a back end, and its tokenizer."""

import sys
from pathlib import Path

from forerun.backends.choice import Choice
from forerun.checkpoint.files import is_gguf
from forerun.checkpoint.model import Checkpoint
from forerun.text.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Model:
    def __init__(
        self,
        name: str | Path,
        quant: str | None = None,
        threads: int | None = None,
        progress: bool = False,
        *,
        backend: str = "auto",
        device: str | None = None,
    ) -> None:
        choice = Choice(backend, device, quant, threads, is_gguf(name))
        self.checkpoint = checkpoint = Checkpoint(name)
        self.name, self.label = checkpoint.files.name, checkpoint.files.label
        self.public_name = checkpoint.files.public_name
        self.tokenizer = Tokenizer(checkpoint.files)
        self.backend = choice.load(checkpoint, progress)
        self.end_ids = checkpoint.end_ids | self.tokenizer.end_ids
        checkpoint.files.remember()
        if progress:
            print(f"{self.backend.name} back end: {self.backend.summary}", file=sys.stderr, flush=True)
