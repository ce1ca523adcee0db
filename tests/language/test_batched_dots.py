"""`pt.dot` with leading axes is NumPy's `matmul`, on the tensor cores."""

import numpy as np
import pytest
from tests.language.places import EVERYWHERE, run
from tests.language.refusals import assert_refused, cases

import pantile as pt

RNG = np.random.default_rng(0)


def whole_numbers(dtype, *shape):
    return RNG.integers(-3, 4, shape).astype(dtype.numpy)


@pt.kernel("b m k, b n k -> b m n: float32")
def bmm(x, w, y):
    b, m, n = pt.tile("b m n")
    acc = pt.zeros((b, m, n), pt.int32 if x.dtype.is_integer else pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(x[b, m, k], w[b, n, k].mT, acc)
    y[b, m, n] = acc


def tiled(b, m, n, k, warps=4):
    return bmm.using(pt.Schedule(tile={"b": b, "m": m, "n": n, "k": k}, warps=warps, stages=2, loader=True))


def check_bmm(place, dtype, tile):
    x, w = whole_numbers(dtype, 3, 13, 48), whole_numbers(dtype, 3, 20, 48)
    expected = x.astype(np.float32) @ w.astype(np.float32).transpose(0, 2, 1)
    np.testing.assert_array_equal(run(place, tiled(*tile), x, w), expected)


@pytest.mark.parametrize("place", [*EVERYWHERE, "sm_80", "gfx1100"])
@pytest.mark.parametrize(
    "tile", [(4, 16, 32, 32, 2), (2, 16, 32, 32, 4), (2, 8, 32, 32, 4), (1, 64, 32, 32, 4)], ids=str
)
def test_matrices_are_dealt_to_warps(place, tile):
    check_bmm(place, pt.bfloat16, tile)


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize("dtype", [pt.float32, pt.int8, pt.float8_e4m3fn], ids=str)
def test_other_dtypes(place, dtype):
    check_bmm(place, dtype, (4, 16, 32, 32, 4))


@pytest.mark.parametrize(("batch", "rows", "instruction"), [(1, 64, "wgmma("), (4, 64, " mma("), (4, 8, " mma(")])
def test_it_runs_on_tensor_cores_straight_from_the_rings(batch, rows, instruction):
    compiled = tiled(batch, rows, 64, 32).compile(*[pt.TensorSpec((64, 256, 256), pt.float16)] * 2, target="sm_90a")
    assert instruction in compiled.lowered and "write_shared" not in compiled.scheduled
    assert ("pending=1" in compiled.scheduled) == (batch == 1)


@pt.kernel("g h m k, g k n, n e -> g h m e: float32")
def chained(x, w, shared, y):
    """The operands are computed, so their padding is not zero."""
    g = pt.tile("g")
    hidden = (x[g, :, :, :] + 1).astype(x.dtype) @ (w[g, :, :] - 1).astype(x.dtype)[:, None]
    y[g, :, :, :] = pt.dot(hidden.astype(x.dtype), shared[:, :], 0.5)


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize(("m", "k", "n"), [(13, 11, 14), (3, 3, 2)])
def test_leading_axes_broadcast(place, m, k, n):
    x, w, shared = (whole_numbers(pt.float16, *shape) for shape in ((3, 3, m, k), (3, k, n), (n, 16)))
    expected = (x + 1.0).astype(np.float32) @ (w - 1)[:, None] @ shared + 0.5
    np.testing.assert_array_equal(run(place, chained.using(pt.Schedule(tile={"g": 2})), x, w, shared), expected)


REFUSED = []
refused = cases(REFUSED)


@refused("transpose the second operand with .mT")
def missing_transpose(x, w, y):
    """b m k, b n k -> b m n"""
    y[:, :, :] = x[:, :, :] @ w[:, :, :]  # here


@refused("an axis of b meets one of c")
def different_batches(x, w, y):
    """b m k, c k n -> b m n"""
    y[:, :, :] = x[:, :, :] @ w[:, :, :]  # here


@refused("leading axes that broadcast")
def unequal_batches(x, y):
    """n -> n"""
    y[:] = pt.sum(pt.zeros((2, 4, 4)) @ pt.zeros((3, 4, 4)))  # here


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusals(function, message):
    assert_refused(function, message)
