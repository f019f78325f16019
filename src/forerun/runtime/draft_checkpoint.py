"""Finding a draft model, and loading it beside the model that it drafts for."""

from typing import Any

import numpy as np

from forerun.backends.choice import load_draft_model
from forerun.checkpoint.files import ModelFiles
from forerun.core.protocols import Backend
from forerun.drafting.networks.draft_model import LEAST_CONTEXT
from forerun.errors import ModelError
from forerun.models.checkpoint import Checkpoint
from forerun.text.core import added_tokens
from forerun.text.tokenizer import Tokenizer

# Tokenizers number their tokens about by frequency, and a small model's output layer is much of its time.
_SHORTLIST = 65_536


class DraftCheckpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._checkpoint = Checkpoint(files)
        tokenizer = Tokenizer(self._checkpoint.files)
        self._digest, self._size = tokenizer.digest, tokenizer.core.get_vocab_size()
        self._added = list(added_tokens(tokenizer.core))

    def load(self, target: Backend[Any], tokenizer_digest: str, progress: bool) -> Backend[Any]:
        """The digest is empty for a model that was made in memory, of which only the size is known."""
        name = self._checkpoint.files.name
        if tokenizer_digest not in ("", self._digest) or (not tokenizer_digest and self._size > target.vocab_size):
            raise ModelError(f"the draft model {name} has other tokens than the model; take one of the same family")
        tokens = np.union1d(np.arange(min(_SHORTLIST, self._size)), self._added).astype(np.int32)
        draft = load_draft_model(target, self._checkpoint, tokens[tokens < target.vocab_size], progress)
        if not draft.branches:
            raise ModelError(f"the draft model {name} cannot run a tree")
        if draft.max_context < LEAST_CONTEXT:
            raise ModelError(f"the draft model {name} has a context of {draft.max_context}, and needs {LEAST_CONTEXT}")
        self._checkpoint.files.remember()
        return draft
