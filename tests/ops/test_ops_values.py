"""Answers that are worked out by hand, since references fail too, and the operators on NumPy arrays."""

import math
from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile import ops, targets
from pantile.ops._registry import entries
from pantile.runtime.inspection import observe
from pantile.testing import accuracy, data


@pytest.mark.parametrize("entry", entries(), ids=lambda entry: entry.name)
def test_numpy_in_and_out(entry):
    case = entry.cases[0]
    tensors = data.make_inputs(case, None)
    assert {type(y) for y in accuracy.evaluate(entry.function, tensors, case.options).values()} == {np.ndarray}
    assert all(comparison.passed for comparison in accuracy.measure(entry, tensors, case.options))


@pytest.mark.parametrize("columns", [8, 40000])
def test_softmax_over_nothing_is_zero(columns):
    x = np.full((8, columns), -math.inf, np.float32)
    x[:4, -4:] = 3
    expected = np.zeros_like(x)
    expected[:4, -4:] = 0.25
    np.testing.assert_array_equal(ops.softmax(x), expected)


def test_nan_stays_in_its_row():
    x = np.ones((3, 5), np.float32)
    x[1, 2] = math.nan
    for function in (ops.softmax, ops.rms_norm, ops.layer_norm):
        np.testing.assert_array_equal(np.isnan(function(x)), np.array([[False] * 5, [True] * 5, [False] * 5]))


def test_sums_are_kept_in_float32():
    assert ops.sum(np.ones(5000, np.float16)) == 5000  # a float16 total would stop at 2048
    assert ops.matmul(np.ones(5000, np.float16), np.ones(5000, np.float16)) == 5000
    np.testing.assert_array_equal(ops.rms_norm(np.full(8, 1000, np.float16)), np.ones(8, np.float16))


@pytest.mark.parametrize("columns", [4, 40000])
def test_layer_norm_when_the_mean_dwarfs_the_spread(columns):
    signs = np.resize(np.float32([-1, 1]), columns)
    x = (2**23 + (signs > 0)).astype(np.float32)  # whose mean, 2^23 + 0.5, is no float32
    np.testing.assert_allclose(ops.layer_norm(x, eps=0.0), signs, rtol=1e-6)


def test_int8_gemms_are_exact():
    product = ops.matmul(np.int8([[-128, 100]]), np.int8([[32], [5]]))
    assert (product.dtype, product.tolist()) == (np.int32, [[-3596]])


def test_negative_strides():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(ops.add(x[::-1, ::-1], x), np.full((3, 4), 11))
    np.testing.assert_array_equal(ops.sum(x[::-1]), [38, 22, 6])


def test_an_error_says_what_was_expected_and_what_came():
    with pytest.raises(ValueError, match=r"^matmul: b has inner size 9 but a has 8 \(a: \[2, 8\], b: \[9, 4\]\)$"):
        ops.matmul(np.zeros((2, 8), np.float32), np.zeros((9, 4), np.float32))
    with pytest.raises(TypeError, match="softmax: x must be float16, bfloat16 or float32, got int32"):
        ops.softmax(np.zeros(3, np.int32))
    with pytest.raises(ValueError, match="rms_norm: x must have at least one dimension"):
        ops.rms_norm(np.zeros((), np.float32))


@pytest.mark.parametrize(
    ("target", "shape", "kernels"),
    [
        ("sm_90a", (8, 3), ["softmax_backward"]),
        ("sm_90a", (2, 17000), ["softmax_backward"]),
        ("sm_80", (8, 17000), ["softmax_backward_stepped"]),
        ("sm_80", (1, 17000), ["softmax_backward_stepped"] * 2),
    ],
    ids=["whole", "sharded", "stepped", "split"],
)
def test_a_weight_near_one_has_an_accurate_float32_gradient(target, shape, kernels):
    """It is about 1e-5 of the incoming one, so an error of one ULP in `sum(y * dy)` would be 1% of it."""
    torch = pytest.importorskip("torch")
    x, dy = torch.randn(shape), torch.randn(shape) + 3
    x[:, 1] = math.log(shape[1]) + 12
    with pt.simulate(replace(targets.find(target), multiprocessors=2)), observe() as launched:
        (dx,) = torch.autograd.grad(ops.softmax(x.requires_grad_()), x, dy)
    (exact,) = torch.autograd.grad(x.double().softmax(-1), x, dy.double())
    assert [each.name for each in launched if "backward" in each.name] == kernels
    assert (dx - exact).abs().max() < 2e-5 * exact.abs().max()


@pytest.mark.parametrize("lead", [12, 20])
@pytest.mark.parametrize("renormalize", [True, False])
def test_an_expert_far_ahead_has_an_accurate_gradient(lead, renormalize):
    """With two experts the gradient is `(dy[0] - dy[1]) * p * (1 - p)`, and its negative."""
    torch = pytest.importorskip("torch")
    logits = torch.tensor([[float(lead), 0.0]], requires_grad=True)
    with pt.simulate("sm_90a"):
        weights, _ = ops.route(logits, 2, renormalize=renormalize)
        (found,) = torch.autograd.grad(weights, logits, torch.tensor([[3.0, 1.0]]))
    slope = 2 * math.exp(-lead) / (1 + math.exp(-lead)) ** 2
    np.testing.assert_allclose(found, [[slope, -slope]], rtol=1e-5)
