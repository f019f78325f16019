"""The training loop, on one process or several."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from itertools import chain, count, islice
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from tqdm import tqdm

from forerun import _native, storage
from forerun.errors import ForerunError, InputError
from forerun.ownership import CHECKPOINT
from forerun.progress import progress_bar
from forerun.train.batches import Group
from forerun.train.features import Shard
from forerun.train.journal import Journal
from forerun.train.objective import Objective
from forerun.train.plan import Plan
from forerun.train.products import NativeProducts
from forerun.train.report import Accuracy

_WARM_UP = 0.03  # of the run
_CURVE_POINTS = 8
_CURVE_GROUPS = 3  # of the held-out passages, for the curve; the last figures use them all
_HELD_OUT_GROUP = 1024
_CHECKPOINT_SECONDS = 60
_CLOSING_SECONDS = 3  # to write the heads and the plot


def new_accelerator(device: str | None) -> Accelerator:
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: PyTorch finds no GPU")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    return Accelerator(
        cpu=not on_gpu,
        mixed_precision="bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )


def learning_rate_share(progress: float) -> float:
    return min((progress + 0.001) / _WARM_UP, 1) * (0.51 + 0.49 * math.cos(math.pi * progress))


def _products(objective: Objective, cpu: _native.Cpu) -> AbstractContextManager[Any]:
    return NativeProducts(cpu) if objective.lm_head.is_cpu else nullcontext()


def measure(objective: Objective, held_out: Sequence[Shard], cpu: _native.Cpu, groups: int | None = None) -> Accuracy:
    hits = torch.zeros(objective.design.depth, 3, dtype=torch.long, device=objective.lm_head.device)
    objective.eval()
    with _products(objective, cpu):
        for group in islice(objective.groups(held_out, _HELD_OUT_GROUP, None), groups):
            hits += objective.hits(group.on(hits.device))
    objective.train()
    top_1, top_5, asked = hits.T
    return Accuracy((top_1 / asked.clamp(min=1)).tolist(), (top_5 / asked.clamp(min=1)).tolist(), int(asked[0]))


class Trainer:
    def __init__(
        self, objective: Objective, plan: Plan, accelerator: Accelerator, cpu: _native.Cpu, state: Path
    ) -> None:
        """Goes on from the checkpoint at `state`, if there is one."""
        self._objective, self._plan, self._accelerator, self._cpu, self._state = (
            objective,
            plan,
            accelerator,
            cpu,
            state,
        )
        self._wrapped = accelerator.prepare_model(objective)
        self._optimiser = torch.optim.AdamW(
            objective.parameters(), betas=plan.recipe.betas, weight_decay=plan.recipe.weight_decay, fused=True
        )
        self.steps = self.seen = 0
        self.curve: list[tuple[int, Accuracy]] = []
        self._progress = 0.0  # of the schedule, from 0 to 1
        if state.exists():
            self._restore()

    def fit(self, shards: Sequence[Shard], held_out: Sequence[Shard], journal: Journal) -> Accuracy | None:
        """Trains until the epochs or the minutes are over. Only the main process gets the accuracy."""
        main = self._accelerator.is_main_process
        planned = self._plan.most_epochs * sum(map(self._objective.tokens_in, shards))
        start = saved_at = monotonic()
        sample = self.measure(held_out, _CURVE_GROUPS) if main else None
        if sample and not self.curve:
            self.curve.append((0, sample))
        # The schedule ends in time for the last measurements, which take as long per position as this one.
        share = sum(shard.answer_tokens for shard in held_out) / max(sample.positions, 1) if sample else 0
        last_step = (
            journal.deadline(self._plan.training_share) - _CLOSING_SECONDS - (1 + max(share, 1)) * (monotonic() - start)
        )
        start, resumed = monotonic(), self._progress

        layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with progress_bar("Training", main, total=1, initial=resumed, bar_format=layout) as bar:
            for groups in self._groups(shards):
                if self._progress >= 1:
                    break
                loss = self._step(groups[self._accelerator.process_index])
                self.seen += sum(group.tokens for group in groups)
                timed = resumed + (1 - resumed) * (monotonic() - start) / max(last_step - start, 1e-6)
                self._progress = min(max(self.seen / max(planned, 1), self._agreed(timed)), 1)
                bar.set_postfix(loss=f"{loss:.2f}", tokens=tqdm.format_sizeof(self.seen), refresh=False)
                bar.update(self._progress - bar.n)
                if not main:
                    continue
                if len(self.curve) <= self._progress * _CURVE_POINTS:
                    self.curve.append((self.seen, self.measure(held_out, _CURVE_GROUPS)))
                journal.save_if_due()
                if monotonic() > saved_at + _CHECKPOINT_SECONDS or self._progress >= 1:
                    self.save()
                    saved_at = monotonic()
        return self.measure(held_out) if main else None

    def measure(self, held_out: Sequence[Shard], groups: int | None = None) -> Accuracy:
        return measure(self._objective, held_out, self._cpu, groups)

    def save(self) -> None:
        tensors = {}
        for name, weight in self._objective.named_parameters():
            tensors[name] = weight.detach()
            tensors |= {f"{name}/{key}": value for key, value in self._optimiser.state[weight].items()}
        curve = [(seen, asdict(accuracy)) for seen, accuracy in self.curve]
        with storage.replacing(self._state, CHECKPOINT) as file:
            file.write(save(tensors, {"place": json.dumps([self.steps, self.seen, self._progress, curve])}))

    def _restore(self) -> None:
        try:
            with safe_open(self._state, "pt", str(self._accelerator.device).removesuffix(":0")) as file:
                self.steps, self.seen, self._progress, curve = json.loads(file.metadata()["place"])
                for name, weight in self._objective.named_parameters():
                    weight.data.copy_(file.get_tensor(name))
                    moments = ("step", "exp_avg", "exp_avg_sq")
                    self._optimiser.state[weight] = {key: file.get_tensor(f"{name}/{key}").clone() for key in moments}
        except SafetensorError as error:
            raise InputError(
                f"{self._state} is damaged ({error}); delete it to train again from the features"
            ) from None
        self.curve = [(seen, Accuracy(**accuracy)) for seen, accuracy in curve]

    def _groups(self, shards: Sequence[Shard]) -> Iterator[tuple[Group, ...]]:
        """For each step still to come, a group for each process."""
        groups = chain.from_iterable(self._epoch(shards, epoch) for epoch in count())
        return islice(zip(*[groups] * self._accelerator.num_processes, strict=False), self.steps, None)

    def _epoch(self, shards: Sequence[Shard], epoch: int) -> Iterator[Group]:
        groups = self._objective.groups(shards, self._plan.batch_tokens or self._plan.recipe.batch_tokens, epoch)
        if not (first := next(groups, None)):
            raise InputError(
                "there is nothing to learn from: the answers are empty, or their features have been removed"
            )
        return chain([first], groups)

    def _step(self, group: Group) -> float:
        accelerator = self._accelerator
        torch.manual_seed(self.steps * accelerator.num_processes + accelerator.process_index)
        with _products(self._objective, self._cpu):
            loss = self._wrapped(group.on(accelerator.device))
        accelerator.backward(loss)
        if not torch.nn.utils.clip_grad_norm_(self._objective.parameters(), self._plan.recipe.most_gradient).isfinite():
            raise ForerunError("training diverged; try a lower --learning-rate")
        peak_rate = self._plan.learning_rate or self._plan.recipe.learning_rate
        self._optimiser.param_groups[0]["lr"] = peak_rate * learning_rate_share(self._progress)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.steps += 1
        return float(loss.detach())

    def _agreed(self, share: float) -> float:
        """The processes' clocks differ, and all must make the same number of steps."""
        return float(self._accelerator.reduce(torch.tensor(share, device=self._accelerator.device), "mean"))
