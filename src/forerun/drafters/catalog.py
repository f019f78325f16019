"""The drafters by name."""

import warnings

from forerun import _native
from forerun.config import HEAD_ARCHITECTURES, MAX_TREE_NODES
from forerun.core.budget import AdaptiveBudget, Budget, FixedBudget
from forerun.core.engine import Engine
from forerun.core.protocols import Backend, Drafter, Heads
from forerun.drafters.auto import AutoDrafter
from forerun.drafters.heads import HeadsDrafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recycling import TEMPLATE, RecyclingDrafter
from forerun.errors import InputError, check_integer
from forerun.heads.files import TrainedHeads

DRAFTERS = ("auto", "recycling", "lookup", *HEAD_ARCHITECTURES, "none")


def check_drafter(name: str, tree_nodes: int | None, heads: TrainedHeads | None = None) -> None:
    if name not in DRAFTERS:
        raise InputError(f"unknown drafter {name!r}; choose from {', '.join(DRAFTERS)}")
    if tree_nodes is not None:
        check_integer("tree_nodes", tree_nodes, 1, len(TEMPLATE) if name == "recycling" else MAX_TREE_NODES)
        if name == "none" and tree_nodes > 1:
            warnings.warn("tree_nodes has no effect with the drafter 'none'", stacklevel=3)
    if heads is None and name in HEAD_ARCHITECTURES:
        raise InputError(f"the drafter {name!r} needs heads (--heads); `forerun train --arch {name}` makes them")
    if heads and name not in ("auto", kind := heads.design.architecture):
        raise InputError(f"the heads {heads.name} are for the drafters {kind!r} and 'auto', not {name!r}")


def new_drafter(name: str, vocab_size: int, heads: Heads | None) -> Drafter | None:
    """One that has seen nothing yet."""
    if heads:
        return HeadsDrafter(vocab_size, heads, alone=name != "auto")
    if name == "auto":
        return AutoDrafter(vocab_size)
    if name == "recycling":
        return RecyclingDrafter(vocab_size)
    return LookupDrafter() if name == "lookup" else None


def new_budget(backend: Backend, tree_nodes: int | None) -> Budget:
    return FixedBudget(tree_nodes) if tree_nodes else AdaptiveBudget(padded=backend.pads_trees)


def new_engine(backend: Backend, name: str, tree_nodes: int | None, heads: Heads | None = None) -> Engine:
    drafter = new_drafter(name, backend.vocab_size, heads)
    return Engine(backend, drafter, new_budget(backend, tree_nodes if drafter else None))


def table_of(drafter: Drafter | None) -> _native.Drafter | None:
    """The part of a drafter that is stored between runs, if it has one."""
    return drafter.core if isinstance(drafter, AutoDrafter) and drafter.has_table else None
