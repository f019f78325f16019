"""Linear layers over a few rows, on a CPU.

A BLAS may take twice as long for two rows as for one, and a third more with the operands the other way round.
Which form is best depends on the library and the CPU, so they race on a model's first passes.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_ROWS = 48
_HEATS = 4  # for each form
_PANEL = 16


def _swapped(rows: Tensor, weight: Tensor) -> Tensor:
    return (weight @ rows.T).T.contiguous()


def _in_panels(rows: Tensor, weight: Tensor) -> Tensor:
    panels = weight.view(-1, _PANEL, weight.shape[1])
    return torch.bmm(rows.expand(len(panels), -1, -1), panels.mT).transpose(0, 1).flatten(1)


_FORMS = (functional.linear, _swapped, _in_panels)


class FewRowProducts:
    def __init__(self, model: nn.Module) -> None:
        self._forwards = {
            module: partial(self._forward, module)
            for module in model.modules()
            if type(module) is nn.Linear
            and type(module.weight) is nn.Parameter
            and module.weight.is_cpu
            and module.weight.is_contiguous()
            and module.out_features % _PANEL == 0
        }
        self._timings = defaultdict[tuple[object, int], list[float]](list)
        self._winners: dict[tuple[object, int], int] = {}

    @contextmanager
    def for_rows(self, rows: int) -> Iterator[None]:
        """Within it, the model's linear layers take the fastest form. A `forward` that others have set is left."""
        modules = (
            [module for module in self._forwards if "forward" not in vars(module)] if 1 < rows <= _MOST_ROWS else []
        )
        for module in modules:
            vars(module)["forward"] = self._forwards[module]
        try:
            yield
        finally:
            for module in modules:
                del vars(module)["forward"]

    def _forward(self, module: nn.Linear, inputs: Tensor) -> Tensor:
        if not inputs.numel():  # an expert that no token was routed to
            return nn.Linear.forward(module, inputs)
        rows, weight = inputs.reshape(-1, inputs.shape[-1]), module.weight
        race = weight.shape, len(rows) if len(rows) < 8 else 4 + len(rows).bit_length()
        if race in self._winners:
            out = _FORMS[self._winners[race]](rows, weight)
        else:
            timings, start = self._timings[race], perf_counter()
            out = _FORMS[len(timings) % len(_FORMS)](rows, weight)
            timings.append(perf_counter() - start)
            if len(timings) >= _HEATS * len(_FORMS):
                self._winners[race] = timings.index(min(timings)) % len(_FORMS)
        return (out if module.bias is None else out + module.bias).reshape(*inputs.shape[:-1], -1)
