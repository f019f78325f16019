"""A model that is ready to run: its weights on a back end, and its tokenizer."""

from pathlib import Path

from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.backends.native.parts import QUANTS
from forerun.checkpoint.model import Checkpoint
from forerun.errors import InputError
from forerun.text.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


class Model:
    def __init__(self, name: str | Path, quant: str, threads: int | None = None, progress: bool = False) -> None:
        if quant not in QUANTS:
            raise InputError(f"unknown quant {quant!r}; choose from {', '.join(QUANTS)}")
        isa, threads = instruction_set(), thread_count(threads)  # refused, if at all, before a download
        self.checkpoint = checkpoint = Checkpoint(name)
        self.name, self.label, self.quant = checkpoint.files.name, checkpoint.files.label, quant
        self.tokenizer = Tokenizer(checkpoint.files)
        self.backend = NativeBackend(checkpoint, quant, isa, threads, progress)
        self.end_ids = checkpoint.end_ids | {token for token in [self.tokenizer.end_id] if token is not None}
        checkpoint.files.remember()
