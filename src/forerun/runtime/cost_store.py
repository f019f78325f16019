"""The costs of a pass, kept between processes, so that the first steps of the next have the right tree size."""

import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from forerun import storage
from forerun.core.costs import PassCosts
from forerun.ownership import COSTS

_FORMAT = 1
_LOCK_SECONDS = 1
_LEAST_TIMINGS = 24  # new ones, for the file to be worth writing


def stored_costs(model_label: str) -> list[Path]:
    return storage.written(storage.home() / "costs", COSTS, f"{model_label}.*")


class CostStore:
    """The file is a cache: if it is missing, damaged or of another format, the costs are measured anew."""

    def __init__(
        self, model_label: str, backend_summary: str, new_costs: Callable[[Sequence[float] | None], PassCosts]
    ) -> None:
        """`new_costs` is given the stored shape, if there is one."""
        digest = hashlib.sha256(backend_summary.encode()).hexdigest()[:16]
        self.path = storage.home() / "costs" / f"{model_label}.{digest}.v{_FORMAT}.json"
        try:
            self.costs = new_costs(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            self.costs = new_costs(None)
        self._saved_timings = 0

    def save(self) -> None:
        if self.costs.timings < self._saved_timings + _LEAST_TIMINGS:
            return
        self._saved_timings = self.costs.timings
        try:
            with (
                storage.if_writable(),
                storage.locked(self.path, _LOCK_SECONDS),
                storage.replacing(self.path, COSTS, durable=False) as file,
            ):
                file.write(json.dumps(self.costs.shape).encode())
        except OSError as error:
            warnings.warn(f"the costs of a step were not saved: {error}", stacklevel=2)
