"""Filling the draft table from the model's own answers."""

import hashlib
from collections.abc import Sequence

from tqdm import tqdm

from forerun.core.budget import AdaptiveBudget, FixedBudget
from forerun.core.engine import MAX_BATCH, Engine
from forerun.core.request import Request, promised_tokens
from forerun.drafters.auto import AutoDrafter
from forerun.drafters.table_store import TableStore
from forerun.job import Job
from forerun.prompts import TaskPrompt, check_lengths, distinct
from forerun.runtime.model import Model

# Sampled answers widen the table, and teach the calibrator to read the sampler's noise.
_TEMPERATURES = (0, 0, 0, 0, 0, 0.7, 0.7, 1.0)
_CACHED_TOKENS = 6000  # with this many in use, or promised, no more prompts are started


def _digest(prompt: TaskPrompt, raw: bool, max_tokens: int) -> int:
    return int.from_bytes(hashlib.sha256(ascii((prompt.text, raw, max_tokens)).encode()).digest()[:8])


def warm(
    model: Model,
    prompts: Sequence[TaskPrompt],
    *,
    max_tokens: int,
    raw: bool = False,
    tree_nodes: int | None = None,
    owner: str | None = None,
    progress: bool = False,
) -> tuple[int, int]:
    """Answers the prompts that the stored table has not seen, and returns their number and their tokens'."""
    backend = model.backend
    drafter = AutoDrafter(backend.vocab_size)
    drafter.reads_prompts = True
    store = TableStore(drafter.core, model.label, model.tokenizer.digest, owner)
    engine = Engine(
        backend,
        drafter,
        FixedBudget(tree_nodes) if tree_nodes else AdaptiveBudget(may_rest=False, padded=backend.pads_trees),
    )
    prompts = distinct(prompts)
    pending = [prompt for prompt in reversed(prompts) if _digest(prompt, raw, max_tokens) not in store.warmed]
    check_lengths(pending, model, raw)
    running: dict[Request, int] = {}
    total, tokens = len(pending), 0
    try:
        with tqdm(
            desc="Warming", initial=len(prompts) - total, total=len(prompts), unit="prompt", disable=not progress
        ) as bar:
            while pending or running:
                while pending and len(running) < MAX_BATCH and promised_tokens(running) < _CACHED_TOKENS:
                    digest = _digest(pending[-1], raw, max_tokens)
                    temperature = _TEMPERATURES[digest % len(_TEMPERATURES)]
                    prompt = pending.pop().prompt(raw)
                    request = Job(model, prompt, max_tokens=max_tokens, temperature=temperature, seed=digest).request
                    running[request] = digest
                    engine.submit(request)
                for request in engine.step():
                    if request.finish_reason:
                        store.warmed.add(running.pop(request))
                        tokens += len(request.answer)
                        bar.update()
                        store.save_if_due()
    finally:
        store.save()
    return total, tokens
