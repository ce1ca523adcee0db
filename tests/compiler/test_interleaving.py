"""Strided stores that fill a row between them become one, and all others still write what the interpreter does."""

import numpy as np
import pytest
from tests.compiler.kernels import named

import pantile as pt
from pantile.runtime.inspection import observe


@pt.kernel("m n, m w! ->")
def spread(x, y, *, step, shifts):
    m, n = pt.tile("m n")
    for number, shift in enumerate(shifts):
        y[m, step * n + shift] = x[m, n] + number


@pt.kernel("m n -> m n")
def turned(x, y, *, tiled=False):
    m, n = pt.tile("m"), pt.tile("n", multiple_of=2) if tiled else pt.span("n")
    y[m, n[1::2]] = 3 * x[m, n[1::2]]
    y[m, n[::2]] = 2 * x[m, n[::2]]


@pt.kernel("m n, m w! ->")
def read_between(x, y):
    m, n = pt.tile("m n")
    y[m, 2 * n] = x[m, n]
    y[m, 2 * n + 1] = 2 * y[m, 2 * n]


def stores(kernel, shapes, order="C", **constants):
    """Those of the scheduled program, whose results must be the interpreter's."""
    rng = np.random.default_rng(0)
    wanted = [np.asarray(rng.integers(-99, 99, shape), np.float16, order=order) for shape in shapes]
    given = [x.copy(order) for x in wanted]
    wanted.append(kernel(*wanted, **constants))
    with pt.simulate("sm_90a"), observe() as launches:
        given.append(kernel(*given, **constants))
    for ours, theirs in zip(given, wanted, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    return named(launches[0].scheduled_program, "store")


@pytest.mark.parametrize(("n", "w"), [(40, 160), (37, 77), (40, 64)])
@pytest.mark.parametrize("shifts", [(0, 1), (1, 0), (-1, 0), (3, 1, 2, 4)])
@pytest.mark.parametrize("order", "CF")
def test_a_row_that_they_fill_is_stored_once(order, shifts, n, w):
    found = stores(spread, [(9, n), (9, w)], order, step=len(shifts), shifts=shifts)
    assert len(found) == (1 if order == "C" else len(shifts))


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("n", [64, 72, 37, 8])
def test_the_halves_of_an_even_row_are_equally_long(n, tiled):
    assert len(stores(turned, [(9, n)], tiled=tiled)) == 1 + n % 2


@pytest.mark.parametrize(("step", "shifts"), [(2, (0,)), (2, (0, 0)), (2, (0, 3)), (4, (0, 1, 2)), (3, (0, 1, 2))])
def test_the_others_give_neighbouring_lanes_neighbouring_elements(step, shifts):
    kernel = spread.using(pt.Schedule(tile={"m": 2, "n": 512}, warps=4, stages=1))
    found = stores(kernel, [(9, 40), (9, 160)], step=step, shifts=shifts)
    assert [op.operands[2].type.layout.run(1) for op in found] == [1] * len(shifts)


def test_a_store_is_not_put_off_past_a_load_of_it():
    assert len(stores(read_between, [(9, 40), (9, 80)])) == 2
