"""The architectures that `forerun train` makes, and the parts that each can do without."""

from dataclasses import dataclass

from forerun.config import HEAD_ARCHITECTURES
from forerun.errors import InputError, check_integer

OPTIONAL_PARTS = ("attention-decoder", "regressive-connection", "augmenting-block")
MAX_DEPTH = 8
SPRIG_WIDTH, MAX_SPRIG_WIDTH = 384, 4096


def late_tap(layers: int) -> tuple[int]:
    """What records hold, and sprig reads: the last layers turn a state into logits, and drop what else it knew.

    Records of format 1 and heads of format 2 do not state their tap, so this formula must stay.
    """
    return (max(layers - 3, layers // 2),)


@dataclass(frozen=True)
class Design:
    architecture: str
    depth: int = 3  # how many heads there are, and so how many levels of a tree they fill
    without: tuple[str, ...] = ()
    width: int = 0  # of sprig heads, whose levels share their weights. The others have the model's
    taps: tuple[int, ...] | None = None  # None for the usual ones

    def __post_init__(self) -> None:
        if self.architecture not in HEAD_ARCHITECTURES:
            raise InputError(f"unknown architecture {self.architecture!r}; choose from {', '.join(HEAD_ARCHITECTURES)}")
        check_integer("the number of heads", self.depth, 1, MAX_DEPTH)
        if self.architecture == "sprig":
            check_integer("the heads' width", self.width, 16, MAX_SPRIG_WIDTH)
        elif self.width or self.taps:
            raise InputError("only the architecture sprig has a width and taps of its own")
        for part in self.without:
            if part not in OPTIONAL_PARTS:
                raise InputError(f"unknown part {part!r}; choose from {', '.join(OPTIONAL_PARTS)}")
            if self.architecture != "clover":
                raise InputError(f"only the architecture clover can do without its {part}")

    @property
    def layers(self) -> int:
        """Of the Augmenting Block."""
        return {"clover": 1, "clover2": 2}.get(self.architecture, 0) * ("augmenting-block" not in self.without)
