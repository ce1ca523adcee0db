"""The smallest form of each kind of fault that random kernels have shown."""

import numpy as np
import pytest

import pantile as pt


def everywhere(kernel, *arguments, targets=("sm_90a", "sm_80", "gfx942")):
    """The results of the interpreter, and then of each target."""
    yield kernel(*arguments)
    for target in targets:
        with pt.simulate(target):
            result = kernel(*arguments)
        yield result


def test_a_listed_tile_that_lies_past_its_span_is_empty():
    @pt.kernel("m 64 -> m/64 64: float32", schedule=pt.Schedule(loader=True, stages=2))
    def first_half(x, y):
        m = pt.tile("m", size=64)
        total = pt.zeros(64)
        for k in pt.steps(m, size=32, only=(2, lambda i: 5 * i)):
            total += pt.sum(x[k, :], 0)
        y[m.start // 64, :] = total

    for y in everywhere(first_half, np.ones((128, 64), np.float32)):
        assert (y == 32).all()


def test_lockstep_does_not_wait_across_a_loop_that_loads():
    @pt.kernel("j 64, k 64 -> 64", schedule=pt.Schedule(loader=True, stages=2, lockstep=True))
    def around(x, z, y):
        total = pt.zeros(64)
        for j in pt.steps("j", size=8):
            total += pt.sum(x[j, :], 0)
            for k in pt.steps("k", size=8):
                total += pt.sum(z[k, :], 0)
            total += pt.sum(x[j + 8, :], 0)
        y[:] = total

    for y in everywhere(around, np.ones((16, 64), np.float32), np.ones((40, 64), np.float32)):
        assert (y == 16 + 2 * 40 + 8).all()


@pytest.mark.parametrize("negated", [pt.function(lambda x: -x), pt.function(lambda x: x * -2.0)])
def test_padding_that_became_negative_zero_is_not_taken_for_zero(negated):
    @pt.kernel("n -> 8, 8, 1: int32")
    def signs(x, positive, negative, total):
        n = pt.span("n", size=8)
        positive[:] = 1 / negated(x[n]).pad(0)
        negative[:] = 1 / x[n].pad(-0.0)
        total[:] = pt.sum(negated(x[n]).bitcast(pt.int32), keepdims=True)

    x = np.float32([-0.0] * 3)
    for positive, negative, total in everywhere(signs, x):
        assert (positive == np.inf).all() and (negative == -np.inf).all() and total == 0


@pytest.mark.parametrize("loader", [False, True])
def test_loading_ahead_does_not_repeat_the_writes_of_a_branch(loader):
    @pt.kernel("2 k 64 -> 64, 1: int32 = 0", schedule=pt.Schedule(loader=loader, stages=2))
    def counting(x, y, count):
        total = pt.zeros(64)
        for k in pt.steps("k", size=8):
            side = 0
            if k.start >= 8:
                side = 1
                pt.atomic_add(count, 0, 1)
            total += pt.sum(x[side, k, :], 0)
        y[:] = total

    x = np.ones((2, 32, 64), np.float32) * np.float32([1, 10])[:, None, None]
    for y, count in everywhere(counting, x):
        assert (y == 8 + 240).all() and count == 3


def test_loading_ahead_does_not_need_what_else_a_branch_gives():
    @pt.kernel("2 k 64 -> 64", schedule=pt.Schedule(loader=False, stages=2))
    def doubling(x, y):
        total = pt.zeros(64)
        for k in pt.steps("k", size=8):
            side = 0
            if k.start >= 8:
                side, total = 1, total * 2
            total += pt.sum(x[side, k, :], 0)
        y[:] = total

    x = np.ones((2, 24, 64), np.float32) * np.float32([1, 10])[:, None, None]
    for y in everywhere(doubling, x):
        assert (y == (8 * 2 + 80) * 2 + 80).all()
