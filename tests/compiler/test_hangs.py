"""Kernels in which one warpgroup could wait for ever on another, or on the producer."""

import numpy as np
import pytest
from tests.compiler.kernels import integers

import pantile as pt

kernel = pt.kernel("m k, k n -> m n: float32, m k: float32 = 0")


@kernel
def inner_loop_on_the_dots_ring(a, b, c, other):
    m, n = pt.tile("m", size=128), pt.tile("n", size=64)
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        for j in pt.steps("k"):
            other[m, j] = a[m, j]
        acc = pt.dot(a[m, k], b[k, n], acc)
    c[m, n] = acc


@kernel
def written_scalar_after_a_dot(a, b, c, other):
    m, n = pt.tile("m", size=128), pt.tile("n", size=64)
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        other[m, k] = pt.full((m, k), 2.0, pt.float32)
        acc += pt.dot(a[m, k], b[k, n]) * other[m.start, k.start]
    c[m, n] = acc


@pt.kernel("m k, k n, m k -> m n: float32, m k: float32")
def slot_refilled_after_a_dot(a, b, x, c, other):
    m, n = pt.tile("m", size=128), pt.tile("n", size=64)
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        before = x[m, k].astype(pt.float32)
        acc = pt.dot(a[m, k], b[k, n], acc)
        other[m, k] = before + x[m, k].astype(pt.float32)
    c[m, n] = acc


@pytest.mark.parametrize(
    ("each", "inputs", "fields"),
    [
        (inner_loop_on_the_dots_ring, 2, {"stages": 3}),
        (written_scalar_after_a_dot, 2, {"stages": 2, "turns": True}),
        (slot_refilled_after_a_dot, 3, {"stages": 1, "turns": True}),
    ],
)
def test_it_ends_with_the_interpreters_results(each, inputs, fields):
    arrays = (integers(128, 256), integers(256, 64, seed=1), integers(128, 256, seed=2))[:inputs]
    chosen = each.using(pt.Schedule(tile={"m": 128, "n": 64, "k": 64}, warps=8, **fields))
    with pt.simulate("sm_90a"):
        results = chosen(*arrays)
    for result, expected in zip(results, chosen(*arrays), strict=True):
        np.testing.assert_array_equal(result, expected)
