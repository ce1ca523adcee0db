"""Axes of two different dimensions do not meet, and the error names both and the likely fix."""

import pytest
from tests.language.refusals import assert_refused, cases

import pantile as pt

CLASHES = []
clashes = cases(CLASHES)


@clashes(r"axis of n meets one of m.*\[:, None\]")
def forgotten_none(x, s, y):
    "m n, m -> m n"
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * s[m]  # here


@clashes(r"axis of n meets one of m.*\[:, None\]")
def equal_fixed_tiles(x, s, y):
    "m n, m -> m n"
    m, n = pt.tile("m n", size=16)
    y[m, n] = pt.where(pt.exp(x[m, n]).astype(pt.float16) > 1, s[m].pad(0), 0)  # here


@clashes(r"axis of n meets one of m.*\[:, None\]")
def whole_dimensions(x, y):
    "m n -> m n"
    y[:, :] = x[:, :] - pt.max(x[:, :], 1)  # here


@clashes(r"axis of k meets one of n.*second operand with \.T")
def forgotten_transpose(x, w, y):
    "m k, n k -> m n"
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n))
    for k in pt.steps("k"):
        acc = pt.dot(x[m, k], w[n, k], acc)  # here
    y[m, n] = acc


@clashes(r"axis of m meets one of n.*\.T")
def turned_accumulator(x, w, y):
    "m k, k n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = pt.dot(x[m, :], w[:, n], pt.zeros((n, m)))  # here


@clashes(r"axis of m meets one of n.*\.T")
def turned_store(x, y):
    "m n -> n m"
    m, n = pt.tile("m n")
    y[n, m] = x[m, n]  # here


@clashes("axis of n meets one of m")
def atomic_of_the_other_sum(x, y):
    "m n -> n = 0"
    m, n = pt.tile("m n")
    pt.atomic_add(y, n, pt.sum(x[m, n], 1))  # here


@clashes("axis of m meets one of n")
def gather_of_pairs(x, rows, y):
    "m n, m: int32 -> m n"
    m, n = pt.tile("m n")
    y[m, n] = x[rows[m], n.index]  # here


@clashes(r"axis of n meets one of m.*\.T")
def turned_by_a_loop(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    value = x[m, n]
    for _ in range(3):
        value = value.T  # here
    y[m, n] = value


@clashes("axis of m meets one of n")
def joined_by_a_branch(a, b, y):
    "m, n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = a[m] if pt.size("m") > 1 else b[n]  # here


@clashes(r"axis of n meets one of m.*\[:, None\]")
def mask_of_positions(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = pt.where(n.index <= m.index, x[m, n], 0)  # here


@pytest.mark.parametrize(("function", "message"), CLASHES)
@pytest.mark.parametrize(("m", "n"), [(2, 4), (16, 16)])
def test_axes_of_two_dimensions_do_not_meet(function, message, m, n):
    assert_refused(function, message, m=m, n=n)
