"""The drafters by name."""

import warnings

from forerun import _native
from forerun.core.budget import AdaptiveBudget, FixedBudget
from forerun.core.engine import Engine
from forerun.core.protocols import MAX_TREE_NODES, Backend, Drafter, Heads
from forerun.drafters.auto import AutoDrafter
from forerun.drafters.heads import HeadsDrafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recycling import TEMPLATE, RecyclingDrafter
from forerun.errors import InputError, check_integer
from forerun.heads.design import ARCHITECTURES
from forerun.heads.files import TrainedHeads

DRAFTERS = ("auto", "recycling", "lookup", *ARCHITECTURES, "none")


def check_drafter(name: str, tree_nodes: int | None, heads: TrainedHeads | None = None) -> None:
    if name not in DRAFTERS:
        raise InputError(f"unknown drafter {name!r}; choose from {', '.join(DRAFTERS)}")
    if tree_nodes is not None:
        check_integer("tree_nodes", tree_nodes, 1, len(TEMPLATE) if name == "recycling" else MAX_TREE_NODES)
        if name == "none" and tree_nodes > 1:
            warnings.warn("tree_nodes has no effect with the drafter 'none'", stacklevel=3)
    if heads is None and name in ARCHITECTURES:
        raise InputError(f"the drafter {name!r} needs heads (--heads); `forerun train --arch {name}` makes them")
    if heads and name not in ("auto", kind := heads.design.architecture):
        raise InputError(f"the heads {heads.name} are for the drafters {kind!r} and 'auto', not {name!r}")


def new_engine(backend: Backend, name: str, tree_nodes: int | None, heads: Heads | None = None) -> Engine:
    """An engine whose drafter has seen nothing yet."""
    drafter: Drafter | None = None
    if heads:
        drafter = HeadsDrafter(backend.vocabulary, heads, alone=name != "auto")
    elif name == "auto":
        drafter = AutoDrafter(backend.vocabulary)
    elif name == "recycling":
        drafter = RecyclingDrafter(backend.vocabulary)
    elif name == "lookup":
        drafter = LookupDrafter()
    return Engine(
        backend,
        drafter,
        FixedBudget(tree_nodes) if tree_nodes and drafter else AdaptiveBudget(padded=backend.pads_trees),
    )


def table_of(engine: Engine) -> _native.Drafter | None:
    """The part of the engine's drafter that is stored between runs, if it has one."""
    return engine.drafter.core if isinstance(engine.drafter, AutoDrafter) and engine.drafter.has_table else None
