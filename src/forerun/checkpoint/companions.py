"""Which of the files that lie beside a model is its drafter."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from forerun.checkpoint.names import DRAFTER_KINDS, gguf_drafters, gguf_models

_TYPE = re.compile(r"([-._:](ud|gguf|i?q\d\w*|b?f(p)?\d\d|mxfp4\w*|\d{5}-of-\d{5}))+$")
# A drafter runs at four bits, so more would only take longer to download. Fewer cost it acceptance.
_TYPES = ("q4_k_m", "q4_0", "q4", "q8", "q5", "q6", "f16")


def plain_name(name: str) -> str:
    """A model's name without its owner, its type of weights and its ending."""
    return _TYPE.sub("", re.sub(r"\s+", "-", name.rpartition("/")[2].strip().lower()))


def _rank(options: Iterable[str], name: str) -> int:
    return next((place for place, option in enumerate(options) if option in name.lower()), 99)


def choose_companion(files: list[str], model: str, *, local: bool) -> str:
    """A GGUF file, or a folder with a slash at its end. `model` is the model's own file, if that is a GGUF one.

    A folder may hold many models. A drafter must then bear its model's name.
    """
    own, place = plain_name(model), PurePosixPath(model).parent
    alone = {plain_name(name) for name in gguf_models(files, local=local)} <= {own} or not model

    def is_named(drafter: str) -> bool:
        return f"{own}-".startswith(plain_name(drafter).partition("-")[2] + "-")

    found = [
        name
        for name in gguf_drafters(files, local=local)
        if PurePosixPath(name).parent in (place, *place.parents) and (alone or is_named(name))
    ]
    found += [f"{kind}/" for kind in DRAFTER_KINDS if alone and f"{kind}/config.json" in files]

    def preference(name: str) -> tuple[bool, int, int, str]:
        return (
            not is_named(name),
            _rank(DRAFTER_KINDS, PurePosixPath(name).name.partition("-")[0]),
            _rank(_TYPES, name),
            name,
        )

    return min(found, key=preference, default="")
