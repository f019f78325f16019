"""What heads are trained on: prompts that the model will answer, and finished conversations."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.core.request import check_prompt
from forerun.errors import InputError
from forerun.prompts import read_records, task_prompt
from forerun.runtime.model import Model


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int32]
    answer_start: int  # of the first answer; the length of the tokens if the model is to write it

    @property
    def finished(self) -> bool:
        return self.answer_start < len(self.tokens)

    @property
    def digest(self) -> int:
        return int.from_bytes(hashlib.sha256(self.tokens.tobytes()).digest()[:7])


def read_examples(path: Path, model: Model, raw: bool) -> list[Example]:
    """Each distinct example once, in a shuffled order that does not depend on the file's."""
    examples = {example.digest: example for example in read_records(path, partial(_example, model, raw))}
    if len(examples) < 2:
        raise InputError(f"{path} needs at least two different prompts: one to learn from, and one to hold out")
    return [examples[digest] for digest in sorted(examples)]


def _example(model: Model, raw: bool, fields: dict[str, Any], line: int) -> Example:
    prompt = task_prompt(fields, line)
    roles = [message["role"] for message in prompt.conversation or ()]
    if prompt.conversation and roles[-1] == "assistant" and not raw:
        tokens, question = (
            model.encode(prompt.chat(prompt.conversation, finished=True)),
            prompt.conversation[: roles.index("assistant")],
        )
        answer_start = min(len(model.encode(prompt.chat(question))), len(tokens) - 1) if question else 0
    else:
        answer_start = len(tokens := model.encode(prompt.prompt(raw)))
    check_prompt(tokens, model.backend.max_context)
    return Example(np.array(tokens, np.int32), answer_start)
