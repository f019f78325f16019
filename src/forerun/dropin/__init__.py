"""`forerun.accelerate`: the engine behind a transformers model's own `generate`. Importing this needs no PyTorch."""

from pathlib import Path
from typing import Literal, TypeVar

from forerun.config import EngineConfig
from forerun.errors import InputError
from forerun.runtime.build import Builder

_Model = TypeVar("_Model")


def accelerate(
    model: _Model,
    drafter: str = "auto",
    tree_nodes: int | None = None,
    *,
    heads: str | Path | Literal[False] | None = None,
    draft_model: str | Path | None = None,
    learn: bool | None = None,
) -> _Model:
    """Makes a transformers model's `generate` faster, in place. docs/transformers.md says what it serves."""
    if not any(kind.__name__ == "GenerationMixin" for kind in type(model).__mro__):
        raise InputError(f"accelerate takes a transformers model that can generate, not a {type(model).__name__}")
    from forerun.dropin.generate import Generate

    builder = Builder(
        EngineConfig(drafter=drafter, tree_nodes=tree_nodes, heads=heads, draft_model=draft_model, learn=learn)
    )
    generate = Generate(restore(model), builder)
    if builder.heads or draft_model:
        generate.prepare()  # heads or a draft model for another model are refused now
    vars(model)["generate"] = generate
    return model


def restore(model: _Model) -> _Model:
    """Undoes `accelerate`, and with `learn=True` stores what the drafter has learned."""
    from forerun.dropin.generate import Generate

    generate = vars(model).get("generate")
    if isinstance(generate, Generate):
        generate.close()
        del vars(model)["generate"]
        if generate.replaced:
            vars(model)["generate"] = generate.replaced
    return model
