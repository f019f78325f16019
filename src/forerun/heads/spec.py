"""One head, of which Clover, Clover-2, Medusa, sprig, EAGLE-3 and a model's MTP layer are specs.

From a state and the token after it, a head guesses the next state, which an output layer turns into logits:

    the model's states -> standardise, fuse -> entry -> layers -> decoder -> a level's own map -> norm
                                                 ^                   ^
                                               token               token

Below the root, a node starts from what its parent carried. Either every level then runs `entry` and the layers again,
or the layers run only at the root, and each level has the `decoder` and a map of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from forerun.checkpoint.tensors import Tensors
from forerun.core.protocols import CacheT, Feed, TopK
from forerun.core.sampling import Floats
from forerun.core.tree import Source
from forerun.heads.design import Design, late_tap
from forerun.heads.vocabulary import Shortlist
from forerun.models.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


class Intake(Enum):
    """How a token comes into a state."""

    NONE = auto()
    ADD = auto()  # a linear map of it is added
    ATTENTION = auto()  # Clover's Attention Decoder adds its value, as far as its key and the state's query agree
    MLP = auto()  # an MLP over both is added
    JOIN = auto()  # a linear map of both replaces the state
    BESIDE = auto()  # the first layer's attention reads both


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    source: Source = Source.HEADS  # as its tokens are reported
    block: ModelConfig  # its width, and its layers with attention
    model_width: int
    taps: tuple[int, ...] = ()
    reads_last_state: bool = True
    state_part: int  # so many channels of the states at a time are brought to unit RMS; 0 for none
    fuses: bool = False  # whether a matrix maps the states to its width
    scaled: tuple[str, ...] = ()  # of "states" and "tokens", those that are then multiplied by a vector
    centred: bool = False  # whether those lose a mean first
    input_epsilon: float = 1e-12
    embeds: bool = False  # whether a token is its embedding, and not its row of the LM head
    entry: Intake = Intake.NONE
    mlps: int = 0  # layers without attention
    decoder: Intake = Intake.NONE
    levels: int = 0  # with maps of their own
    residual_levels: bool = True  # whether that is h + SiLU(W h), and not a linear map of h and the token
    widens: bool = False  # whether a last map leads to the model's width, standardised as "targets" says
    normed_residual: bool = False  # with BESIDE: whether the residual stream starts from the state after its norm
    carries_output: bool = False  # whether children start from the state after its last norm
    starts_from_zeros: bool = False  # whether it reads the first token too, after a state of zeros

    @property
    def attends(self) -> bool:
        return bool(self.block.layers)

    @property
    def state_width(self) -> int:
        return (len(self.taps) + self.reads_last_state) * self.model_width

    @property
    def token_width(self) -> int:
        return self.model_width if self.entry is Intake.ADD else self.block.hidden

    @property
    def groups(self) -> int:
        """An Attention Decoder has the model's number of heads, or the nearest below that divides the width."""
        return max(count for count in range(1, self.block.attention.heads + 1) if self.block.hidden % count == 0)

    def shapes(self) -> Shapes:
        """Of its weights, by their names. Those of the layers with attention are `block.N.` and a Llama's names."""
        width, model, shapes = self.block.hidden, self.model_width, Shapes()
        for name in self.scaled:
            size = self.state_width if name == "states" else self.token_width
            shapes |= {f"{name}.{kind}": (size,) for kind in ("scale", "mean")[: 1 + self.centred]}
        if self.fuses:
            shapes["fuse.weight"] = width, self.state_width
        for name, intake in ("entry", self.entry), ("decoder", self.decoder):
            if intake not in (Intake.NONE, Intake.ADD):
                shapes[f"{name}.norm.weight"] = (width,)
            if intake is Intake.ATTENTION:
                shapes |= {f"{name}.query.weight": (width, width), f"{name}.key_value.weight": (2 * width, width)}
            elif intake not in (Intake.NONE, Intake.BESIDE):
                shapes[f"{name}.mix.weight"] = width, model if intake is Intake.ADD else 2 * width
        for layer in range(self.mlps):
            shapes |= self.mlp_shapes(layer)
        for level in range(self.levels):
            inputs = 2 * width if level and not self.residual_levels else width
            shapes |= {f"heads.{level}.linear.weight": (width, inputs), f"heads.{level}.norm.weight": (width,)}
        if not self.levels:
            shapes["out_norm.weight"] = (width,)
        if self.widens:
            shapes |= {"out.weight": (model, width)} | dict.fromkeys(
                ("out_bias", "targets.scale", "targets.mean"), (model,)
            )
        return shapes

    def mlp_shapes(self, layer: int) -> Shapes:
        width, inner = self.block.hidden, self.block.intermediate
        matrices = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        shapes: Shapes = {f"block.{layer}.mlp.{name}_proj.weight": shape for name, shape in matrices.items()}
        return shapes | {f"block.{layer}.post_attention_layernorm.weight": (width,)}


def trained_spec(design: Design, model: ModelConfig) -> Spec:
    block, name = model.block(design.layers), f"{design.architecture} heads"
    medusa = Spec(name=name, block=block, model_width=model.hidden, state_part=model.hidden, levels=design.depth)
    if design.architecture == "sprig":
        return replace(
            medusa,
            block=replace(block, hidden=design.width, intermediate=3 * design.width, epsilon=1e-6),
            taps=late_tap(len(model.layers)) if design.taps is None else design.taps,
            fuses=True,
            scaled=("states", "tokens"),
            centred=True,
            entry=Intake.ADD,
            mlps=1,
            levels=0,
            widens=True,
        )
    if design.architecture == "clover2":  # it takes the first token in before the block, and its heads are linear
        decoder = Intake.ATTENTION if design.depth > 1 else Intake.NONE
        return replace(medusa, entry=Intake.ATTENTION, decoder=decoder, residual_levels=False)
    if design.architecture == "medusa" or "regressive-connection" in design.without:
        return medusa
    return replace(medusa, decoder=Intake.MLP if "attention-decoder" in design.without else Intake.ATTENTION)


class HeadWeights(NamedTuple):
    """What an importer makes of a file. A head may also have an `embedding.weight` and an `lm_head.weight`."""

    spec: Spec
    tensors: Tensors  # under the spec's names
    vocabulary: NDArray[np.int32]  # the tokens that it always ranks
    quant: str | None  # on a model that is quantised. None for the model's own
    stored_as: tuple[str, str] | None = None  # a label and a kind, if it is large enough to be converted only once


class Head(Protocol[CacheT]):
    """A head that is loaded on a back end."""

    spec: Spec
    token_bytes: int  # of a cache
    key: str  # what decides a cache's content. Empty if that cannot be stored

    def open(self) -> CacheT: ...

    def fork(self, cache: CacheT, length: int) -> CacheT: ...

    def earliest_fork(self, cache: CacheT) -> int: ...

    def commit(self, cache: CacheT, path: list[int]) -> None: ...

    def shortlist(self) -> Shortlist:
        """A new one, for one tenant."""

    def forward(
        self, level: int, feeds: Sequence[Feed[CacheT]], states: Floats, shortlists: Sequence[Shortlist]
    ) -> tuple[TopK, Floats]:
        """Takes the state before each new node. Gives each scored node's ranking, and what it carries to its children.

        Each scored node comes with the shortlist among which its next token is ranked.
        """
