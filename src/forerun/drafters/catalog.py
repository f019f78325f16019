"""The drafters by name."""

import warnings

from forerun.core.budget import AdaptiveBudget, FixedBudget
from forerun.core.engine import Engine
from forerun.core.protocols import MAX_TREE_NODES, Backend, Drafter
from forerun.drafters.auto import AutoDrafter
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recycling import TEMPLATE, RecyclingDrafter
from forerun.errors import InputError, check_integer

DRAFTERS = ("auto", "recycling", "lookup", "none")


def check_drafter(name: str, tree_nodes: int | None) -> None:
    if name not in DRAFTERS:
        raise InputError(f"unknown drafter {name!r}; choose from {', '.join(DRAFTERS)}")
    if tree_nodes is not None:
        check_integer("tree_nodes", tree_nodes, 1, len(TEMPLATE) if name == "recycling" else MAX_TREE_NODES)
        if name == "none" and tree_nodes > 1:
            warnings.warn("tree_nodes has no effect with the drafter 'none'", stacklevel=3)


def new_engine(backend: Backend, name: str, tree_nodes: int | None) -> Engine:
    """An engine whose drafter has seen nothing yet."""
    drafter: Drafter | None = None
    if name == "auto":
        drafter = AutoDrafter(backend.vocabulary)
    elif name == "recycling":
        drafter = RecyclingDrafter(backend.vocabulary)
    elif name == "lookup":
        drafter = LookupDrafter()
    return Engine(backend, drafter, FixedBudget(tree_nodes) if tree_nodes and drafter else AdaptiveBudget())
