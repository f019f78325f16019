"""Filling the draft table from the model's own answers."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from itertools import chain

from forerun.chat.request import GenerationRequest
from forerun.config import EngineConfig
from forerun.drafting.auto import AutoDrafter
from forerun.progress import progress_bar
from forerun.prompts import TaskPrompt, check_lengths, distinct
from forerun.runtime.build import Builder
from forerun.runtime.job import Job, JobMaker
from forerun.runtime.model import Model

# Sampled answers widen the table, and teach the calibrator to read the sampler's noise.
_TEMPERATURES = (0, 0, 0, 0, 0, 0.7, 0.7, 1.0)
_CACHED_TOKENS = 6000  # with this many in use, or promised, no more prompts are started


def _digest(prompt: TaskPrompt, raw: bool, max_tokens: int) -> int:
    return int.from_bytes(hashlib.sha256(ascii((prompt.text, raw, max_tokens)).encode()).digest()[:8])


def warm(
    config: EngineConfig, prompts: Sequence[TaskPrompt], *, max_tokens: int, raw: bool, tenant: str | None
) -> tuple[int, int]:
    """Answers the prompts that the stored table has not seen, and returns their number and their tokens'."""
    builder, model = Builder(config), Model(config)
    runner = builder.build(
        model.backend,
        model.table_name,
        new_drafter=lambda table: AutoDrafter(model.backend.vocab_size, table=table, reads_prompts=True),
    )
    store, maker = runner.preload(tenant), JobMaker(model)
    assert store
    prompts = distinct(prompts)
    pending = [prompt for prompt in prompts if _digest(prompt, raw, max_tokens) not in store.warmed]
    check_lengths(pending, model, raw)
    digests: dict[Job, int] = {}

    def job_for(prompt: TaskPrompt) -> Job:
        digest = _digest(prompt, raw, max_tokens)
        temperature = _TEMPERATURES[digest % len(_TEMPERATURES)]
        options = {"max_tokens": max_tokens, "temperature": temperature, "seed": digest}
        [job] = maker.jobs(GenerationRequest(prompts=[prompt.prompt(raw)], options=options), tenant)
        digests[job] = digest
        return job

    done, tokens = len(prompts) - len(pending), 0
    bar = progress_bar("Warming", config.progress, initial=done, total=len(prompts), unit="prompt")
    with closing(runner), bar:
        for job in chain.from_iterable(runner.keep_full(map(job_for, pending), _CACHED_TOKENS)):
            store.warmed.add(digests.pop(job))
            tokens += len(job.request.answer)
            bar.update()
    return len(pending), tokens
