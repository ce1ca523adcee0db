"""`pt.scan` and `pt.reduce` combine the live elements in order, by a function that need not commute."""

from typing import NamedTuple

import numpy as np
import pytest
from tests.language.places import EVERYWHERE, run
from tests.language.refusals import assert_refused, cases

import pantile as pt

RNG = np.random.default_rng(0)

# Rows, columns and warps: all in registers, across lanes, across a few warps, across many, and in threes.
SHAPES = [(32, 5, 1), (8, 48, 4), (1, 1024, 4), (1, 4096, 8), (3, 96, 3)]


def affine(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@pt.kernel("m n, m n -> m n")
def recurrence(a, b, h, *, rows, columns, axis, reverse):
    m, n = pt.tile("m n", size=(rows, columns))
    h[m, n] = pt.scan(affine, (a[m, n], b[m, n]), axis, reverse=reverse)[1]


@pt.kernel("m n, m n -> m n")
def last_state(a, b, h, *, rows, columns, axis):
    m, n = pt.tile("m n", size=(rows, columns))
    h[m, n] = pt.reduce(affine, (a[m, n], b[m, n]), axis, keepdims=True)[1]


def stepwise(a, b, axis):
    a, h = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0).copy()
    for t in range(1, len(h)):
        h[t] += a[t] * h[t - 1]
    return np.moveaxis(h, 0, axis)


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize(("rows", "columns", "warps", "axis"), [*((*each, 1) for each in SHAPES), (64, 8, 4, 0)])
def test_a_linear_recurrence(place, rows, columns, warps, axis):
    """Odd factors never wrap to 0, so every element and its place count in every later one."""
    shape = (max(rows - 3, 1), columns - columns // 3)
    a, b = RNG.integers(0, 50, shape, np.int32) * 2 + 1, RNG.integers(-50, 50, shape, np.int32)
    schedule, sizes = pt.Schedule(warps=warps), {"rows": rows, "columns": columns, "axis": axis}
    forward, backward = (run(place, recurrence.using(schedule), a, b, reverse=x, **sizes) for x in (False, True))
    np.testing.assert_array_equal(forward, stepwise(a, b, axis))
    np.testing.assert_array_equal(backward, np.flip(stepwise(np.flip(a, axis), np.flip(b, axis), axis), axis))
    total = run(place, last_state.using(schedule), a, b, **sizes)
    np.testing.assert_array_equal(total, np.broadcast_to(np.take(forward, [-1], axis), shape))


class Moments(NamedTuple):
    count: pt.Tile
    mean: pt.Tile
    squares: pt.Tile


def welford(a, b):
    count, delta = a.count + b.count, b.mean - a.mean
    share = b.count / count
    return Moments(count, a.mean + delta * share, a.squares + b.squares + delta * delta * a.count * share)


@pt.kernel("m n -> m: float32, m: int32, m n: float32, m n: float32")
def statistics(x, variance, greatest, segments, smooth, temperature: float):
    m, n = pt.tile("m"), pt.span("n")
    tile = x[m, n]
    moments = pt.reduce(welford, Moments(1, tile, 0), 1)
    variance[m] = moments.squares / max(pt.size("n"), 1)
    greatest[m] = pt.reduce(lambda a, b: b if b[0] > a[0] else a, (tile, n.index), -1)[1]
    segments[m, n] = pt.scan(lambda a, b: (pt.where(b[1], b[0], a[0] + b[0]), a[1] | b[1]), (tile, tile > 1), 1)[0]
    smooth[m, n] = pt.scan(
        lambda a, b: max(a, b) + temperature * pt.log1p(pt.exp(-abs(a - b) * (1 / temperature))), tile, 1
    )


@pytest.mark.parametrize("place", EVERYWHERE)
def test_moments_argmax_segments_and_a_captured_scalar(place):
    x = RNG.standard_normal((3, 70)).astype(np.float16)
    variance, greatest, segments, smooth = run(place, statistics.using(pt.Schedule(tile={"m": 2})), x, 0.5)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(variance, wide.var(1), rtol=1e-5)
    np.testing.assert_array_equal(greatest, wide.argmax(1))
    np.testing.assert_allclose(segments, stepwise(wide <= 1, wide, 1), atol=1e-5)
    np.testing.assert_allclose(smooth, 0.5 * np.logaddexp.accumulate(wide / 0.5, 1), atol=1e-5)


@pt.kernel("m n, m: int32 -> m")
def product_of_first(x, lengths, y):
    m = pt.index("m")
    y[m] = pt.reduce(lambda a, b: a * b, x[m, pt.span("n").narrow(stop=lengths[m])] + 1, 0)


@pytest.mark.parametrize("place", EVERYWHERE)
def test_a_reduction_of_nothing_is_zero(place):
    assert run(place, product_of_first, np.ones((3, 9), np.float32), np.int32([0, 1, 5])).tolist() == [0, 2, 32]


@pt.kernel("m n -> m n, m n")
def products(x, forward, backward):
    m = pt.tile("m")
    forward[m, :], backward[m, :] = pt.cumprod(x[m, :]), pt.cumprod(x[m, :], reverse=True)


@pytest.mark.parametrize("place", EVERYWHERE)
def test_cumprod(place):
    x = RNG.choice(np.float32([-2, -1, 0.5, 1]), (3, 75))
    forward, backward = run(place, products.using(pt.Schedule(tile={"m": 2})), x)
    np.testing.assert_array_equal(forward, x.cumprod(1))
    np.testing.assert_array_equal(backward, x[:, ::-1].cumprod(1)[:, ::-1])


REFUSED = []
refused = cases(REFUSED)


@refused("must return a tuple of 2")
def too_few_results(x, y):
    """n -> n"""
    y[:] = pt.scan(lambda a, b: a[0] + b[0], (x[:], x[:]), 0)[0]  # here


@refused("must return one value")
def no_result(x, y):
    """n -> n"""
    y[:] = pt.scan(lambda a, b: None, x[:], 0)  # here


@refused("needs a function")
def swapped_arguments(x, y):
    """n -> n"""
    y[:] = pt.scan(x[:], x[:], 0)  # here


@refused("cannot use a tile; pass that among xs")
def captured_tile(x, y):
    """n -> n"""
    weights = x[:]

    def weighted(a, b):
        return a + b * weights  # here

    y[:] = pt.scan(weighted, weights, 0)


@refused("only do arithmetic on its arguments, not load")
def table_lookup(x, y):
    """n: int32 -> n"""
    y[:] = pt.scan(lambda a, b: x[a + b], x[:], 0)  # here


@refused("cannot write, print or check")
def side_effect(x, y):
    """n -> n"""

    def noisy(a, b):
        y[0] = a  # here
        return a + b

    y[:] = pt.scan(noisy, x[:], 0)


@refused("this scan restarts in each tile of n")
def scan_of_a_free_tile(x, y):
    """n -> n"""
    n = pt.tile("n")
    y[n] = pt.scan(pt.maximum, x[n], 0)  # here


@refused("this sort sees one tile of n")
def sort_of_a_free_tile(x, y):
    """n -> n"""
    n = pt.tile("n")
    y[n] = pt.sort(x[n])  # here


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusals(function, message):
    assert_refused(function, message)
