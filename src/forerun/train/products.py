"""Matrix products on the native 8-bit kernels, which about halves the time of training on a CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from forerun import _native
from forerun.errors import ForerunError


def multiply(cpu: _native.Cpu, left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, within about 1%. Only `left` may be as small as a gradient."""
    out = torch.empty(len(left), len(right) + -len(right) % _native.PANEL)
    if not cpu.multiply(left.detach().numpy(), right.detach().numpy(), out.numpy()):
        raise ForerunError("training diverged; try a lower --learning-rate")
    return out[:, : len(right)].contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, cpu: _native.Cpu, inputs: Tensor, weight: Tensor) -> Tensor:
        context.cpu = cpu
        context.save_for_backward(inputs, weight)
        return multiply(cpu, inputs, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (inputs, weight), (_, of_inputs, of_weight) = (
            gradients,
            context.saved_tensors,
            context.needs_input_grad,
        )
        return (
            None,
            multiply(context.cpu, gradient, weight.T) if of_inputs else None,
            multiply(context.cpu, gradient.T, inputs.T) if of_weight else None,
        )


class NativeProducts(TorchFunctionMode):
    """Within it, as within an autocast, a linear layer's three products are the native core's."""

    def __init__(self, cpu: _native.Cpu) -> None:
        super().__init__()
        self._cpu = cpu

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if (
            func is torch.nn.functional.linear
            and args[0].dim() == 2
            and len(args[0])
            and all(bias is None for bias in args[2:])
        ):
            return _Linear.apply(self._cpu, *args[:2])  # type: ignore[no-untyped-call]
        return func(*args, **(kwargs or {}))
