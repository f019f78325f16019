import pytest
import torch

from forerun import ForerunError, _native
from forerun.train.products import NativeProducts, multiply


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 1, 40), (200, 50, 64), (97, 33, 131)])
def test_products_of_any_layout_and_thread_count(isa, rows, columns, depth):
    torch.manual_seed(0)
    left, right = torch.rand(rows, depth) * 1e-8, torch.rand(columns, depth)
    results = [
        multiply(_native.Cpu(isa, threads, patient=False), a, b)
        for threads in (1, 3)
        for a in (left, left.T.contiguous().T)
        for b in (right, right.T.contiguous().T)
    ]
    assert all(torch.equal(result, results[0]) for result in results)
    assert relative_error(results[0], left @ right.T) < 0.015


def test_a_layers_gradients_are_close_to_pytorchs():
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(72, 40, bias=False), torch.randn(50, 72, requires_grad=True)
    exact = torch.autograd.grad(layer(inputs).square().sum(), [inputs, layer.weight])
    with NativeProducts(_native.Cpu("scalar", 1)):
        loss = layer(inputs).square().sum()
    for found, expected in zip(torch.autograd.grad(loss, [inputs, layer.weight]), exact, strict=True):
        assert 1e-4 < relative_error(found, expected) < 0.03


def test_weights_that_are_not_finite_end_the_training():
    with pytest.raises(ForerunError, match="diverged"):
        multiply(_native.Cpu("scalar", 1), torch.ones(2, 3), torch.full((2, 3), torch.nan))
