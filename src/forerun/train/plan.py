"""Everything that a training run is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.config import Config, LoadConfig
from forerun.errors import InputError, check_integer, check_number
from forerun.heads.design import Design

USUAL_TOKENS = 1_000_000
_TRIAL_SHARE = 0.1  # of --minutes, to time heads before they are installed


class Recipe(NamedTuple):
    """How an architecture is trained."""

    learning_rate: float = 1e-3
    batch_tokens: int = 640
    epochs: int = 3
    timed_epochs: int = 8  # the most within --minutes. After these, heads mostly learn their data by heart
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.01
    most_gradient: float = 0.5
    dropout: float = 0
    sampled_tokens: int = 768  # in a softmax, beside the batch's targets
    level_share: float = 0.7  # of the loss, from one level to the next
    state_weight: float = 0  # of a pull towards the model's own hidden state
    learns_prompts: bool = True


RECIPES = {
    "medusa": Recipe(),
    "clover": Recipe(),
    "clover2": Recipe(state_weight=10),
    # Its dropout lets it see little data many times.
    "sprig": Recipe(
        learning_rate=2e-3,
        batch_tokens=512,
        epochs=8,
        timed_epochs=16,
        betas=(0.9, 0.98),
        weight_decay=0.05,
        most_gradient=1,
        dropout=0.2,
        sampled_tokens=512,
        level_share=0.5,
        state_weight=20,
        learns_prompts=False,
    ),
}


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
        if self.copy_layer and not self.design.layers:
            raise InputError("--copy-layer starts an Augmenting Block, and these heads have none")
        if bool(self.prompts) == self.recorded:
            raise InputError("give either --prompts FILE or --recorded")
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

    def suits(self, design: Design) -> bool:
        return all(getattr(design, field) == value for field, value in self.asked.items() if field != "depth")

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
    def recipe(self) -> Recipe:
        return RECIPES[self.design.architecture]

    @property
    def most_epochs(self) -> float:
        return self.epochs or (self.recipe.timed_epochs if self.minutes else self.recipe.epochs)

    @property
    def training_share(self) -> float:
        """Of --minutes, by which the training must have ended."""
        return 1 if self.out else 1 - _TRIAL_SHARE
