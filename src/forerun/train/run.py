"""`forerun train`, from prompts or records to heads that are written to a folder, or installed."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import torch
from accelerate import Accelerator
from torch import Tensor

from forerun import _native, storage
from forerun.backends.choice import beyond_torch
from forerun.backends.native.cpu import instruction_set, thread_count
from forerun.checkpoint.files import ModelFiles
from forerun.errors import InputError
from forerun.heads.design import late_tap
from forerun.heads.files import CONFIG, PLOT, REPORT, TrainedHeads, write_heads
from forerun.heads.installed import (
    NOT_INSTALLED,
    SHIPPED,
    WORK,
    check_writable,
    copy_heads,
    find_heads,
    install,
    installed_folder,
    remove_work,
)
from forerun.heads.records import records_folder
from forerun.models.checkpoint import Checkpoint
from forerun.models.layers import Attention, Layer, Mlp
from forerun.models.lora import holds_adapter
from forerun.ownership import CURVES, TRAINING_REPORT
from forerun.runtime.model import Model
from forerun.train.features import PassageShard, Shard
from forerun.train.fit import Trainer, measure, new_accelerator
from forerun.train.journal import Journal
from forerun.train.objective import Objective, token_frequencies, with_earlier
from forerun.train.plan import Plan
from forerun.train.recorded import openings, recorded_names, recorded_shards
from forerun.train.report import Accuracy, plot_curves
from forerun.train.sources import PromptFeatures
from forerun.train.trial import Trial, try_heads


@dataclass(frozen=True)
class Result:
    accuracy: Accuracy
    report: dict[str, Any]
    folder: Path
    # If they were to be installed:
    before: Accuracy | None = None  # on the same text, of the heads that they would replace
    trial: Trial | None = None
    installed: bool = False


def _is_plain(layer: Layer) -> bool:
    attends = isinstance(layer.mixer, Attention) and layer.mixer.projections == "qkv"
    return attends and isinstance(layer.feed_forward, Mlp)


def train(plan: Plan, started: float) -> Result | None:
    """Only the main process gets the result. `started` is when it began, by `monotonic`."""
    if plan.out and (plan.out / CONFIG).exists():
        raise InputError(f"{plan.out} already holds trained heads; choose another --out")
    accelerator = new_accelerator(plan.load.device)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    threads = plan.load.threads or max(1, thread_count(None) // neighbours)
    torch.set_num_threads(threads)
    with accelerator.main_process_first():
        model = _load(plan, accelerator, threads) if plan.prompts else None
        checkpoint = model.checkpoint if model else Checkpoint(plan.load.model, plan.load.revision, lora=plan.load.lora)
    config = checkpoint.config
    if plan.copy_layer and not all(map(_is_plain, config.layers)):
        raise InputError("--copy-layer needs a model of plain layers, with no experts, recurrence or shared keys")
    run = _Run(plan, checkpoint, model, accelerator)
    if plan.features and plan.features.resolve().is_relative_to(run.work.resolve()):
        raise InputError(f"--features cannot be kept in {run.work}, which is deleted at the end")
    with ExitStack() as stack:
        if accelerator.is_main_process:
            check_writable(run.out)
            run.out.mkdir(parents=True, exist_ok=True, mode=0o777 if plan.out and not run.private else 0o700)
            try:
                stack.enter_context(storage.locked(run.work / "run", timeout=0))
            except filelock.Timeout:
                raise InputError(f"another run is training into {run.out}") from None
        accelerator.wait_for_everyone()
        if not run.work.is_dir():
            raise InputError(f"every process must see the same folder {run.out}; put it on a shared file system")
        result = run.finish(threads, started)
        # A process that exits right after its last step can abort, while PyTorch's threads still free its tensors.
        accelerator.wait_for_everyone()
        accelerator.end_training()
    if result:
        remove_work(run.work)
    return result


def _load(plan: Plan, accelerator: Accelerator, threads: int) -> Model:
    files = ModelFiles(plan.load.model, revision=plan.load.revision)
    on_cpu = bool(beyond_torch(plan.load, files.is_gguf, holds_adapter(files)))
    device = "cpu" if on_cpu else str(accelerator.device).replace("cpu:0", "cpu")
    return Model(replace(plan.load, threads=threads, progress=accelerator.is_main_process, device=device))


class _Run:
    def __init__(self, plan: Plan, checkpoint: Checkpoint, model: Model | None, accelerator: Accelerator) -> None:
        self._checkpoint, self._model, self._accelerator = checkpoint, model, accelerator
        self._records = records_folder(checkpoint.fingerprint, plan.tenant)
        self._record_names = [] if model else recorded_names(self._records)
        self._start = TrainedHeads(plan.start) if plan.start else None
        if not (plan.start or plan.fresh or plan.out):
            found = find_heads(checkpoint.identity, plan.tenant)
            # The user has not chosen the heads that ship, so another design needs no --fresh.
            if found and (plan.suits(found.design) or not Path(found.name).is_relative_to(SHIPPED)):
                self._start = found
        self.private = plan.recorded or bool(self._start and self._start.private)
        self.out = plan.out or installed_folder(checkpoint.fingerprint, plan.tenant, private=self.private)
        self.work = self.out / WORK
        if self._start:
            taps = self._start.weights_for(checkpoint.identity).spec.taps  # which refuses another model's now
            if taps not in ((), late_tap(len(checkpoint.config.layers))) and not (plan.prompts and plan.out):
                raise InputError(f"the heads {self._start.name} read other layers than usual: give --prompts and --out")
            plan = plan.continuing(self._start.name, self._start.design)
        self._plan = plan
        self._prompts = PromptFeatures(plan, plan.prompts, model, accelerator) if model and plan.prompts else None

    def finish(self, threads: int, started: float) -> Result | None:
        plan, main = self._plan, self._accelerator.is_main_process
        journal = Journal(self.work / "journal.json", self._settings(), plan.minutes, started)
        shards, held_out = self._shards(journal)
        if main:
            journal.save()
        torch.manual_seed(0)
        objective = self._objective(shards)
        _native.keep_freed_memory()
        cpu = _native.Cpu(instruction_set(), threads, patient=False)
        trainer = Trainer(objective, plan, self._accelerator, cpu, self.work / "checkpoint.safetensors")
        accuracy = trainer.fit(shards, held_out, journal)
        if accuracy is None:
            return None
        tokens = sum(map(objective.tokens_in, shards))
        report = {
            "tokens": tokens,
            "answer_tokens": sum(shard.answer_tokens for shard in shards),
            "passages": len({number for shard in shards for number in shard.numbers}),
            "epochs": trainer.seen / tokens,
            "steps": trainer.steps,
            "seconds": journal.seconds,
            "held_out": asdict(accuracy),
            "curve": [{"tokens": seen, **asdict(point)} for seen, point in trainer.curve],
        }
        trained = plan.out or self.work / "heads"
        self._write(trained, objective, report, trainer.curve)
        if plan.out:
            return Result(accuracy, report, plan.out)
        # The heads whose place these would take. Another run may have installed some meanwhile.
        rivals, before = (
            find_heads(self._checkpoint.identity, plan.tenant, private=bool(self.private or plan.tenant)),
            None,
        )
        if rivals:
            unseen = torch.zeros(self._checkpoint.config.vocab_size)
            before = measure(self._loaded(rivals, unseen).to(self._accelerator.device), held_out, cpu)
        model = self._model or _load(plan, self._accelerator, threads)
        prompts = self._prompts.trial_prompts if self._prompts else openings(held_out)
        trial = try_heads(model, trained, prompts, journal.deadline(1))
        if trial.heads_pay and not (before and accuracy.expected_tokens <= before.expected_tokens):
            folder = install(trained, self._checkpoint.fingerprint, plan.tenant)
            return Result(accuracy, report, folder, before, trial, installed=True)
        copy_heads(trained, self.out / NOT_INSTALLED)
        return Result(accuracy, report, self.out / NOT_INSTALLED, before, trial)

    def _settings(self) -> dict[str, object]:
        plan, free = self._plan, ("out", "load", "design", "asked", "features", "prompts", "start", "tenant")
        settings = {
            name: value for name, value in vars(plan).items() if name not in free
        }  # or are here in another form
        settings |= {**(self._prompts.origin if self._prompts else {}), **asdict(plan.design)}
        settings |= {"features": plan.features and str(plan.features.resolve()), "quant": plan.load.quant}
        return settings | {
            "processes": self._accelerator.num_processes,
            "start": self._start and self._start.tensors.digest(),
        }

    def _shards(self, journal: Journal) -> tuple[Sequence[Shard], Sequence[Shard]]:
        if self._prompts:
            return self._prompts.shards(self.work, journal)
        names = journal.shards or journal.fix_shards(self._record_names)
        return recorded_shards(self._records, names, self._checkpoint.config.hidden)

    def _objective(self, shards: Sequence[Shard]) -> Objective:
        plan, checkpoint = self._plan, self._checkpoint
        frequencies = token_frequencies(shards, checkpoint.config.vocab_size)
        if self._start:
            return self._loaded(self._start, frequencies, plan.vocabulary)
        objective = Objective(checkpoint, plan.design, frequencies, plan.vocabulary)
        objective.start_afresh(shards)
        if plan.copy_layer and isinstance(shards[-1], PassageShard):
            objective.copy_last_layer(shards[-1].scale)
        return objective

    def _loaded(self, heads: TrainedHeads, frequencies: Tensor, vocabulary: int | None = None) -> Objective:
        weights, design = heads.weights_for(self._checkpoint.identity), heads.design
        design = design if weights.spec.levels else replace(design, depth=self._plan.design.depth)
        frequencies = with_earlier(frequencies, weights.vocabulary)
        objective = Objective(self._checkpoint, design, frequencies, vocabulary or len(weights.vocabulary))
        objective.head.load(weights.tensors)
        return objective

    def _write(
        self, folder: Path, objective: Objective, report: dict[str, Any], curve: list[tuple[int, Accuracy]]
    ) -> None:
        folder.mkdir(exist_ok=True)
        text, private = json.dumps(report, indent=2) + "\n", self.private
        storage.publish(folder / REPORT, TRAINING_REPORT, text.encode(), private=private)
        title = f"{objective.design.architecture} heads for {self._checkpoint.files.public_name}"
        storage.publish(folder / PLOT, CURVES, plot_curves(curve, title), private=private)
        weights = {name: weight.detach().cpu().numpy() for name, weight in objective.head.weights().items()}
        write_heads(folder, self._checkpoint, objective.design, weights, objective.vocabulary.cpu().numpy(), private)
