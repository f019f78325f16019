"""Everything that a training run is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from forerun.config import Config, LoadConfig
from forerun.errors import InputError, check_integer, check_number
from forerun.heads.design import Design

USUAL_TOKENS = 1_000_000
USUAL_EPOCHS = 3
MOST_TIMED_EPOCHS = 8  # after these, heads mostly learn their data by heart


@dataclass(frozen=True, kw_only=True)
class Plan(Config):
    load: LoadConfig
    design: Design
    prompts: Path
    raw: bool
    max_tokens: int
    out: Path
    features: Path | None
    minutes: float | None
    tokens: int | None
    epochs: float | None
    vocabulary: int
    learning_rate: float
    batch_tokens: int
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
        if not self.prompts.exists():
            raise InputError(f"cannot read {self.prompts}: there is no such file")
        for folder in filter(None, (self.out, self.features)):
            if folder.exists() and not folder.is_dir():
                raise InputError(f"{folder} is a file, and a folder is needed")

    @property
    def most_epochs(self) -> float:
        return self.epochs or (MOST_TIMED_EPOCHS if self.minutes else USUAL_EPOCHS)
