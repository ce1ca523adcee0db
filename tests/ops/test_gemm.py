"""GEMMs for decoding: split-K, epilogues, batch invariance, and the choice of schedules."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import torch

import pantile as pt
from pantile import ops
from pantile.ops.gemm.kernels import product
from pantile.runtime.inspection import observe
from pantile.testing import check, data

BF16 = ml_dtypes.bfloat16


def on(target):
    return pt.simulate(target) if target else contextlib.nullcontext()


def small_integers(*shape, dtype=BF16):
    """Sums of these are exact in float32, in any order."""
    return np.random.default_rng(sum(shape)).integers(-2, 3, shape).astype(dtype)


@pt.function
def gain_and_residual(y, rows, columns, *, gain, residual):
    return y * gain[columns] + residual[rows, columns]


@pt.function
def positions(y, rows, columns):
    return y + 100 * rows.index[:, None] + columns.index


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "gfx942"])
@pytest.mark.parametrize(("k", "count"), [(72, 1), (6152, 2)])
def test_bias_and_epilogue_are_fused_whether_or_not_k_is_split(target, k, count):
    x, weight, bias = small_integers(3, k), small_integers(72, k), small_integers(72)
    gain, residual = small_integers(72, dtype=np.float32) / 4, small_integers(3, 72)
    with pt.simulate(target), observe() as launches:
        y = ops.linear(x, weight, bias, activation=gain_and_residual.bind(gain=gain, residual=residual))
    assert [kernel.name for kernel in launches] == ["product"] * count
    expected = (x.astype(np.float64) @ weight.astype(np.float64).T + bias.astype(np.float64)) * gain
    np.testing.assert_array_equal(y, (expected + residual.astype(np.float64)).astype(BF16))


def test_an_epilogue_counts_rows_through_the_leading_dimensions():
    y = ops.linear(np.zeros((3, 2, 8), np.float32).swapaxes(0, 1), np.zeros((4, 8), np.float32), activation=positions)
    np.testing.assert_array_equal(y, 100 * np.arange(6).reshape(2, 3, 1) + np.arange(4))


@pt.function
def gated_by_position(y, rows, columns, *, gate):
    return pt.tanh(y * gate[rows, columns])


@pytest.mark.parametrize("target", [None, "sm_90a"])
def test_the_gradient_of_an_epilogue_sees_the_same_positions(target):
    x, weight = torch.randn(2, 5, 16, requires_grad=True), (torch.randn(24, 16) / 4).requires_grad_()
    gate = torch.randn(10, 24)
    with on(target):
        check(
            lambda x, w: ops.linear(x, w, activation=gated_by_position.bind(gate=gate)),
            lambda x, w: torch.tanh(x @ w.T * gate.view(2, 5, 24)),
            x,
            weight,
        )


def test_an_epilogue_with_two_parameters_is_refused():
    @pt.function
    def forgetful(y, gain):
        return y * gain

    with pytest.raises(TypeError, match=r"linear: activation must take .* got forgetful\(y, gain\)"):
        ops.linear(small_integers(2, 8), small_integers(4, 8), activation=forgetful)


def test_an_int8_split_k_gemm_is_exact():
    a, b = np.full((2, 16384), -128, np.int8), np.full((16, 16384), 127, np.int8).T
    a[:, 0] = 1  # the sum is odd and above 2^24, so float32 partials would round it
    with pt.simulate("sm_90a"), observe() as launches:
        c = ops.matmul(a, b)
    assert len(launches) == 2
    assert (c == 127 - 16383 * 128 * 127).all()


def test_a_large_row_major_int8_operand_is_transposed_once():
    a, b = small_integers(256, 272, dtype=np.int8), small_integers(272, 264, dtype=np.int8)
    with pt.simulate("sm_90a"), observe() as launches:
        c = ops.matmul(a, b)
    assert [kernel.name for kernel in launches] == ["copy_elements", "product"]
    np.testing.assert_array_equal(c, a.astype(np.int32) @ b.astype(np.int32))


def rows_that_change(function, x, counts):
    """The numbers of rows at which the last rows of x give other bits than they do among all of them."""
    whole = function(x)
    return [count for count in counts if not data.same_bits(function(x[-count:]), whole[-count:])]


@pytest.mark.parametrize(
    ("target", "dtype"),
    [(None, torch.bfloat16), ("sm_90a", torch.bfloat16), ("sm_90a", torch.float32), ("gfx942", torch.float16)],
)
def test_a_batch_invariant_row_keeps_its_bits(target, dtype):
    k = 200 if dtype is torch.float32 else 2056
    x, b = torch.randn(70, k).to(dtype), torch.randn(24, k).to(dtype).T
    with on(target):
        invariant = lambda a: ops.matmul(a, b, out_dtype=torch.float32, batch_invariant=True)  # noqa: E731
        assert rows_that_change(invariant, x, (1, 20)) == []


def test_batch_invariance_holds_through_an_epilogue_and_for_the_gradient_of_x():
    x, weight, bias = torch.randn(9, 300), torch.randn(200, 300) / 16, torch.randn(200)

    def result_and_gradient(x):
        x = x.detach().requires_grad_()
        y = ops.linear(x, weight, bias, activation="silu", batch_invariant=True)
        return torch.cat([y.detach(), *torch.autograd.grad(y, x, y.detach())], 1)

    assert rows_that_change(result_and_gradient, x, (1, 2)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("n", "k"), [(1024, 8192), (6144, 4096), (1000, 1001)])
def test_batch_invariance_on_a_gpu(n, k, dtype):
    x, b = torch.randn(4096, k, device="cuda").to(dtype), torch.randn(n, k, device="cuda").to(dtype).T
    invariant = lambda a: ops.matmul(a, b, out_dtype=torch.float32, batch_invariant=True)  # noqa: E731
    assert rows_that_change(invariant, x, (1, 2, 16, 17, 33, 64, 100, 128, 257, 512, 1024, 3000)) == []


TILES = [(128, 256, 8), (128, 224, 8), (192, 96, 12), (160, 128, 8), (128, 48, 8), (64, 96, 4), (64, 64, 8)]
TILES += [(48, 64, 4), (32, 48, 2), (16, 64, 4), (16, 32, 2), (8, 64, 4)]


@pytest.mark.parametrize(("m", "n", "warps"), TILES)
@pytest.mark.parametrize(("dtype", "order"), [(BF16, "C"), (BF16, "F"), (np.int8, "F")])
def test_each_kind_of_tile_is_exact(m, n, warps, dtype, order):
    a, b = small_integers(m - 3, 304, dtype=dtype), small_integers(304, n + 16, dtype=dtype)
    result = np.empty((len(a), b.shape[1]), np.int32 if dtype is np.int8 else np.float32)
    with pt.simulate("sm_90a"):
        kernel = product.using(pt.Schedule(tile={"m": m, "n": n}, warps=warps))
        kernel(a, np.asarray(b, order=order), None, out=(result, None))
    np.testing.assert_array_equal(result, a.astype(np.float32) @ b.astype(np.float32))
