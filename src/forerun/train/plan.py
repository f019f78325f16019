"""Everything that a training run is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.config import Config, LoadConfig
from forerun.errors import InputError, check_integer, check_number
from forerun.heads.design import Design

USUAL_TOKENS = 1_000_000
USUAL_EPOCHS = 3
MOST_TIMED_EPOCHS = 8  # after these, heads mostly learn their data by heart
SPRIG_EPOCHS = 8  # its dropout lets it see the data more often; twice as many in --minutes
_TRIAL_SHARE = 0.1  # of --minutes, to time heads before they are installed


@dataclass(frozen=True, kw_only=True)
class Plan(Config):
    load: LoadConfig
    design: Design
    asked: Mapping[str, Any]  # the fields of the design that were given, and are not defaults
    prompts: Path | None
    recorded: bool
    tenant: str | None  # whose records, and whose heads
    start: str | None  # heads to go on from
    fresh: bool  # whether those in use are not gone on from
    raw: bool
    max_tokens: int
    out: Path | None  # None installs them
    features: Path | None
    minutes: float | None
    tokens: int | None
    epochs: float | None
    vocabulary: int
    learning_rate: float | None
    batch_tokens: int | None
    copy_layer: bool

    def __post_init__(self) -> None:
        for name in "max_tokens", "tokens", "vocabulary", "batch_tokens":
            if (value := getattr(self, name)) is not None:
                check_integer("--" + name.replace("_", "-"), value, 1)
        for name, most in ("minutes", 1e6), ("epochs", 1000), ("learning_rate", 1):
            if (value := getattr(self, name)) is not None:
                check_number("--" + name.replace("_", "-"), value, 0, most, above_low=True)
        if self.load.device not in (None, "cpu", "cuda"):
            raise InputError("training runs on the --device cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs")
        if self.copy_layer and not self.design.block_layers:
            raise InputError("--copy-layer starts an Augmenting Block, and these heads have none")
        if bool(self.prompts) == self.recorded:
            raise InputError("give either --prompts FILE or --recorded")
        if self.design.architecture != "sprig" and (self.recorded or not self.out):
            raise InputError(
                "only sprig heads learn from --recorded, or are installed; the others need --prompts and --out"
            )
        if self.recorded and (self.features or self.tokens or self.raw):
            raise InputError("--features, --tokens and --raw go with --prompts")
        if self.start and (self.fresh or self.copy_layer):
            raise InputError("--from goes with neither --fresh nor --copy-layer")
        if self.tenant and self.out and not self.recorded:
            raise InputError("--api-key chooses whose records are read, or whose heads are installed")
        if self.prompts and not self.prompts.exists():
            raise InputError(f"cannot read {self.prompts}: there is no such file")
        for folder in filter(None, (self.out, self.features)):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file, and a folder is needed")

    def continuing(self, name: str, design: Design) -> "Plan":
        """From those heads, whose design it takes on. Sprig's levels share their weights, so its depth is free."""
        if design.architecture == "sprig":
            design = replace(design, depth=self.asked.get("depth", design.depth))
        for field, value in self.asked.items():
            if getattr(design, field) != value:
                raise InputError(
                    f"the heads {name} have the {field} {getattr(design, field)}, not {value}; --fresh starts new ones"
                )
        return replace(self, design=design, learning_rate=self.learning_rate or 1e-3)

    @property
    def most_epochs(self) -> float:
        if self.design.architecture == "sprig":
            return self.epochs or SPRIG_EPOCHS * (2 if self.minutes else 1)
        return self.epochs or (MOST_TIMED_EPOCHS if self.minutes else USUAL_EPOCHS)

    @property
    def training_share(self) -> float:
        """Of --minutes, by which the training must have ended."""
        return 1 if self.out else 1 - _TRIAL_SHARE

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or (2e-3 if self.design.architecture == "sprig" else 1e-3)

    @property
    def step_tokens(self) -> int:
        return self.batch_tokens or (512 if self.design.architecture == "sprig" else 640)
