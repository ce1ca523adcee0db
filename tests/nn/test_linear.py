"""`nn.Linear` stands in for `torch.nn.Linear`."""

import copy
import inspect

import pytest
import torch

from pantile import nn
from pantile.runtime.inspection import observe
from pantile.testing import assert_close


def pair(bias=True):
    stock = torch.nn.Linear(24, 40, bias)
    ours = nn.Linear(24, 40, bias)
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def outcome(module, x):
    x = x.detach().requires_grad_()
    y = module(x)
    upstream = torch.linspace(-1, 1, y.numel()).bfloat16().view(y.shape).to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], upstream)]


def test_it_has_the_same_arguments_and_starts_from_the_same_values():
    assert inspect.signature(nn.Linear) == inspect.signature(torch.nn.Linear)
    states = []
    for kind in (nn.Linear, torch.nn.Linear):
        torch.manual_seed(0)
        states.append(kind(in_features=8, out_features=4, dtype=torch.float16).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(24,), (2, 5, 24)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("given", "autocast"),
    [
        (torch.float32, None),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float16),
    ],
)
def test_results_and_gradients_have_the_stock_dtypes_and_accuracy(given, autocast, bias, shape):
    (ours, stock), x = pair(bias), torch.randn(shape).to(given)
    truth = outcome(copy.deepcopy(stock).double(), x.double())
    with torch.autocast("cpu", autocast, enabled=autocast is not None), observe() as launches:
        found, plain = outcome(ours, x), outcome(stock, x)
    assert "product" in [kernel.name for kernel in launches]
    assert [each.dtype for each in found] == [each.dtype for each in plain]
    for actual, expected, baseline in zip(found, truth, plain, strict=True):
        assert_close(actual, expected, baseline=baseline)


def test_an_empty_batch_gives_zero_gradients():
    y, dx, dweight, dbias = outcome(pair()[0], torch.zeros(0, 24))
    assert (y.shape, dx.shape) == ((0, 40), (0, 24))
    assert not dweight.any()
    assert not dbias.any()


def test_a_wrong_width_is_named():
    with pytest.raises(ValueError, match=r"x: \[2, 23\], weight: \[40, 24\]"):
        pair()[0](torch.zeros(2, 23))
