"""Computing the features of a file of prompts, on one process or several, within the run's time."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path

from accelerate import Accelerator

from forerun import storage
from forerun.errors import InputError
from forerun.heads.design import late_tap
from forerun.heads.spec import trained_spec
from forerun.progress import progress_bar
from forerun.runtime.model import Model
from forerun.train.collect import collect, tasks_of
from forerun.train.examples import read_examples
from forerun.train.features import FeatureStore, PassageShard
from forerun.train.journal import Journal
from forerun.train.plan import USUAL_TOKENS, Plan

_HELD_OUT_EXAMPLES, _HELD_OUT_PER_MINUTE = 64, 4
_HELD_OUT_TIME, _FEATURES_TIME = 0.1, 0.6  # the shares of --minutes by which each must be computed
_LEAST_DRAFTABLE = 200  # tokens in each part, however long they take: on fewer, an accuracy means nothing


def _total(shards: Sequence[PassageShard]) -> int:
    return sum(shard.train_tokens for shard in shards)


class PromptFeatures:
    def __init__(self, plan: Plan, prompts: Path, model: Model, accelerator: Accelerator) -> None:
        self._plan, self._model, self._accelerator = plan, model, accelerator
        examples = read_examples(prompts, model, plan.raw)
        digest = hashlib.sha256(repr([example.digest for example in examples]).encode()).hexdigest()[:16]
        self.origin = {"model": model.checkpoint.fingerprint, "prompts": digest, "max_tokens": plan.max_tokens}
        config = model.checkpoint.config
        # Heads without taps can use such features too. If they are to be installed, their rivals may need them.
        if taps := trained_spec(plan.design, config).taps or (() if plan.out else late_tap(len(config.layers))):
            self.origin["taps"] = list(taps)
        held_out = min(_HELD_OUT_EXAMPLES, math.ceil(len(examples) / 10))
        # A short run answers only a few of them: started all at once, none would get far.
        answered = min(held_out, math.ceil(_HELD_OUT_PER_MINUTE * plan.minutes)) if plan.minutes else held_out
        self._held_out = examples[:held_out]
        self._examples = {"held-out": examples[:answered], "training": examples[held_out:]}

    @property
    def trial_prompts(self) -> list[list[int]]:
        """Those of the held-out examples."""
        return [example.tokens[: max(example.answer_start, 1)].tolist() for example in self._held_out]

    def shards(self, work: Path, journal: Journal) -> tuple[list[PassageShard], list[PassageShard]]:
        """Those to train on, and those held out. Computes those that are missing."""
        store = FeatureStore(self._plan.features or work / "features", self.origin)
        # Runs that share features take turns at computing them, so that the later finds them done.
        with storage.locked(store.folder / "computing") if self._accelerator.is_main_process else nullcontext():
            self._accelerator.wait_for_everyone()
            names = journal.shards or journal.fix_shards(self._compute(store, journal))
            if missing := [name for name in names if not (store.folder / name).exists()]:
                raise InputError(f"{store.folder} has lost {missing[0]}; delete {work} to start again")
            return [PassageShard(store.folder / name) for name in names], store.shards("held-out")

    def _compute(self, store: FeatureStore, journal: Journal) -> list[str]:
        plan = self._plan
        self._collect(store, journal, "held-out", math.inf, _HELD_OUT_TIME, again=False)
        if not any(shard.draftable_tokens for shard in store.shards("held-out")):
            raise InputError("heads cannot be measured: each held-out answer has one token; see --max-tokens and --raw")
        if not (plan.tokens or plan.minutes):
            self._collect(store, journal, "training", math.inf, _FEATURES_TIME, again=False)
        wanted = plan.tokens or (math.inf if plan.minutes else USUAL_TOKENS)
        self._collect(store, journal, "training", wanted, _FEATURES_TIME, again=True)
        shards = store.shards("training")
        before = accumulate((shard.train_tokens for shard in shards), initial=0)
        return [
            shard.path.name for shard, total in zip(shards, before, strict=False) if total < (plan.tokens or math.inf)
        ]

    def _collect(
        self, store: FeatureStore, journal: Journal, part: str, tokens: float, time_share: float, *, again: bool
    ) -> None:
        accelerator, shards = self._accelerator, store.shards(part)
        processes = accelerator.num_processes
        accelerator.wait_for_everyone()  # so that all have seen the same shards
        done = {number for shard in shards for number in shard.numbers}
        tasks = tasks_of(self._examples[part], again=again, skipped=done, share=(accelerator.process_index, processes))
        with progress_bar(
            f"Computing {part} features",
            accelerator.is_main_process and _total(shards) < tokens,
            total=None if tokens == math.inf else tokens,
            initial=_total(shards),
            unit="token",
            unit_scale=True,
        ) as bar:

            def on_progress(train_tokens: int) -> None:
                bar.update(train_tokens * processes)
                if accelerator.is_main_process:
                    journal.save_if_due()

            lacking = _LEAST_DRAFTABLE - sum(shard.draftable_tokens for shard in shards)
            if lacking > 0 or not journal.is_past(time_share):
                collect(
                    self._model,
                    tasks,
                    store,
                    part,
                    max_tokens=self._plan.max_tokens,
                    train_tokens=(tokens - _total(shards)) / processes,
                    deadline=journal.deadline(time_share),
                    least_draftable=-(-lacking // processes),
                    on_progress=on_progress,
                )
        accelerator.wait_for_everyone()
