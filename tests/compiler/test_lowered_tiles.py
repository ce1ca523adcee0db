"""Ops that move data between threads give NumPy's result in the simulator."""

import numpy as np
import pytest

import pantile as pt
from pantile import Schedule

SHAPES = [(1, 1024, 4), (8, 48, 4), (64, 4, 2), (3, 40, 3), (16, 64, 1)]


def integers(*shape):
    return np.random.default_rng(0).integers(-50, 50, shape).astype(np.float32)


def simulated(kernel, rows, columns, warps, *arguments, **constants):
    """With a schedule of the kernel's own, since some work within a tile."""
    schedule = Schedule(tile={"m": rows, "n": columns}, warps=warps)
    with pt.simulate("sm_90a"):
        return pt.kernel(kernel.signature, schedule=schedule)(kernel.__wrapped__)(*arguments, **constants)


@pt.kernel("m n -> m n")
def centred(x, y, *, axis):
    m, n = pt.tile("m n")
    tile = x[m, n]
    y[m, n] = tile - pt.max(tile, axis, keepdims=True) + pt.sum(tile, axis, keepdims=True)


@pt.kernel("m n -> m n")
def running(x, y, *, axis, reverse):
    m, n = pt.tile("m n")
    y[m, n] = pt.cumsum(x[m, n], axis, reverse=reverse)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("rows", "columns", "warps"), SHAPES)
def test_reductions_ignore_padding(rows, columns, warps, axis):
    x = integers(max(rows - 1, 1), columns - 3) - 60
    expected = x - x.max(axis, keepdims=True) + x.sum(axis, keepdims=True)
    np.testing.assert_array_equal(simulated(centred, rows, columns, warps, x, axis=axis), expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("rows", "columns", "warps"), SHAPES)
def test_scans(rows, columns, warps, axis, reverse):
    x = integers(rows, columns - 4 * (columns > 4))
    expected = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    np.testing.assert_array_equal(simulated(running, rows, columns, warps, x, axis=axis, reverse=reverse), expected)


@pt.kernel("m n -> n m")
def transposed(x, y):
    m, n = pt.tile("m n")
    y[n, m] = x[m, n].T


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_transposing_copy(dtype):
    x = integers(80, 112).astype(dtype)
    np.testing.assert_array_equal(simulated(transposed, 64, 64, 4, x), x.T)


@pt.kernel("m 96 -> m 96")
def rearranged(x, y, *, cut):
    m = pt.tile("m")
    row = x[m, :]
    pairs = row.reshape((m, 48, 2))
    swapped = pt.concatenate([pairs[:, :, 1:], pairs[:, :, :1]], 2).reshape((m, 96))
    y[m, :] = pt.concatenate([swapped[:, cut:], swapped[:, :cut]], 1)


@pytest.mark.filterwarnings("ignore:.*has a tile for n")
@pytest.mark.parametrize("cut", [32, 5])
def test_slices_and_reshapes(cut):
    x = integers(11, 96)
    expected = np.roll(x.reshape(11, 48, 2)[:, :, ::-1].reshape(11, 96), -cut, 1)
    np.testing.assert_array_equal(simulated(rearranged, 8, 96, 2, x, cut=cut), expected)


@pt.kernel("m n -> m n, m n")
def through_memory(x, scratch, y):
    m, n = pt.tile("m"), pt.span("n")
    scratch[m, n] = x[m, n]
    y[m, n] = scratch[m, pt.size("n") - 1 - n.index]


def test_a_program_reads_what_it_wrote():
    x = integers(3, 512)
    np.testing.assert_array_equal(simulated(through_memory, 1, 512, 4, x)[1], x[:, ::-1])


@pt.kernel("m -> 1: int32 = 0, m: int32")
def tickets(x, counter, order):
    i = pt.index("m")
    order[i] = pt.atomic_add(counter, 0, 1)


def test_a_scalar_atomic_happens_once_for_each_program():
    with pt.simulate("sm_90a"):
        counter, order = tickets(integers(5))
    assert counter[0] == 5
    assert sorted(order) == [0, 1, 2, 3, 4]


@pt.kernel("m n -> n")
def column_sums(x, y):
    n = pt.tile("n")
    total = pt.zeros((n,), pt.float32)
    for m in pt.steps("m"):
        total += pt.sum(x[m, n], 0)
    y[n] = total


@pytest.mark.parametrize("rows", [0, 3, 8, 70])
@pytest.mark.parametrize("columns", [512, 301])
@pytest.mark.parametrize("loader", [False, True])
def test_pipelines_without_dots(rows, columns, loader):
    x = integers(rows, columns)
    with pt.simulate("sm_90a"):
        got = column_sums.using(Schedule(tile={"m": 8, "n": 512}, stages=3, loader=loader))(x)
    np.testing.assert_array_equal(got, x.sum(0))


def test_a_tile_too_large_for_registers_is_refused():
    with pytest.raises(pt.CompileError, match="gives each thread"):
        simulated(transposed, 1024, 1024, 1, integers(4, 4))


@pt.kernel("96 -> 32, 3, 32 3", schedule=Schedule(warps=3))
def in_threes(x, by_rows, by_columns, running):
    tile = x[:].reshape(32, 3)
    by_rows[:], by_columns[:], running[:, :] = pt.sum(tile, 1), pt.sum(tile, 0), pt.cumsum(tile, 0)


def test_a_reshape_does_not_split_lanes_by_an_odd_number():
    rows = integers(32, 3)
    with pt.simulate("sm_90a"):
        found = in_threes(rows.ravel())
    for actual, expected in zip(found, (rows.sum(1), rows.sum(0), rows.cumsum(0)), strict=True):
        np.testing.assert_array_equal(actual, expected)
