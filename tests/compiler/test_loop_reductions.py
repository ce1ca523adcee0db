"""Reductions across threads leave loops, and the results stay the source's."""

import math

import numpy as np
import pytest
from tests.compiler.kernels import named, spec, specialised

import pantile as pt

TARGETS = ["sm_90a", "gfx942"]
ROWS = pt.Schedule(tile={"m": 2, "n": 256}, warps=4, stages=1)


def crossings(kernel, *specs, **constants):
    """The shuffles and barriers in the loops of a lowered kernel."""
    lowered = specialised(kernel, specs, constants=constants, tile=ROWS.tile, warps=4, stages=1).lowered_program
    return [op for loop in named(lowered, "for", "while") for op in named(loop.blocks[0], "shuffle", "barrier")]


def agree(kernel, target, *arrays, schedule=ROWS, **constants):
    with np.errstate(all="ignore"):
        expected = kernel(*arrays, **constants)
        with pt.simulate(target):
            found = kernel.using(schedule)(*arrays, **constants)
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


UPDATES = {
    "sum": lambda total, x: total + pt.sum(x, 1),
    "two sums": lambda total, x: total - pt.sum(x * x, 1) / 3 + pt.sum(x, 1) * 0.5 + 1,
    "chosen": lambda total, x: pt.where(pt.arange(total.shape[0]) >= 0, pt.sum(x, 1) + total, total),
    "max": lambda best, x: pt.maximum(best, pt.max(x, 1)),
    "min": lambda best, x: pt.minimum(pt.min(x, 1), best),
}


@pt.kernel("m n -> m")
def fold(x, y, *, form):
    m = pt.tile("m")
    total = pt.full((m,), 0.25, pt.float32)
    for n in pt.steps("n"):
        total = UPDATES[form](total, x[m, n]) if form != "two sums" else UPDATES[form](total, x[m, n]) - 1
    y[m] = total


@pytest.mark.parametrize("form", UPDATES)
def test_a_step_crosses_no_threads(form):
    assert not crossings(fold, spec(8, 1000, dtype=pt.float32), form=form)
    x = normal(3, 700)
    x[1, 300], x[2, 699] = np.nan, np.inf
    for target, length in zip(TARGETS * 2, (700, 257, 1, 0), strict=True):
        agree(fold, target, x[:, :length], form=form)


@pt.kernel("m n -> (): int32")
def count_positive(x, y):
    pt.index("m")
    count = 0
    for m in pt.steps("m"):
        for n in pt.steps("n"):
            if n.start >= 0:
                count += pt.sum(x[m, n] + 1 > 0)
    y[()] = count


def test_nested_loops_and_branches_over_two_axes():
    assert not crossings(count_positive, spec(8, 1000, dtype=pt.float32))
    agree(count_positive, "sm_90a", normal(5, 300))


@pt.kernel("m n -> m n")
def running_sum(x, y):
    m = pt.tile("m")
    before = pt.zeros((m, 1), pt.float32)
    for n in pt.steps("n"):
        y[m, n] = before + pt.cumsum(x[m, n], 1)
        before += pt.sum(x[m, n], 1, keepdims=True)


def test_a_sum_that_a_step_reads_stays_whole():
    agree(running_sum, "sm_90a", normal(3, 700))


@pt.kernel("m n -> m 3")
def statistics(x, y, *, guard, start=-math.inf, reads_max=False):
    m = pt.tile("m")
    top, total, mean = pt.full((m,), start, pt.float32), pt.zeros((m,), pt.float32), pt.zeros((m,), pt.float32)
    for n in pt.steps("n"):
        s = x[m, n]
        new = pt.maximum(top, pt.max(s, 1))
        base = pt.where(new == -math.inf, 0.0, new) if guard else new
        p, alpha = pt.exp(s - base[:, None]), pt.exp(top - base)
        total = total * alpha + pt.sum(p, 1)
        mean = pt.sum(p * (s - base[:, None] if reads_max else n.index), 1) + alpha * mean
        top = new
    y[m, 0], y[m, 1], y[m, 2] = top, total, 0.0 if reads_max else mean
    if reads_max:
        pt.check(pt.isnan(mean) | (mean <= 0), "a weight is above 1")


def hostile_rows():
    x = normal(7, 700) * 3
    x[1, 1:], x[2], x[3, 5], x[4, 600] = -np.inf, -np.inf, np.nan, np.inf
    x[5] *= 1e30
    x[6] -= 1e4
    return x


@pytest.mark.parametrize(("guard", "start"), [(False, -math.inf), (True, -math.inf), (False, -1e30)])
def test_each_thread_keeps_its_own_max(guard, start):
    assert not crossings(statistics, spec(8, 1000, dtype=pt.float32), guard=guard, start=start)
    for target, length in zip(TARGETS * 2, (700, 257, 3, 0), strict=True):
        agree(statistics, target, hostile_rows()[:, :length], guard=guard, start=start)


def test_a_first_step_with_no_score_gives_nan_or_the_right_sum():
    x = np.zeros((2, 700), np.float32)
    x[:, :600] = -np.inf
    with pt.simulate("sm_90a"):
        totals = statistics.using(pt.Schedule(tile={"m": 1, "n": 256}, warps=2, stages=1))(x, guard=False)[:, 1]
    assert ((totals == 100) | np.isnan(totals)).all()


def test_a_max_that_a_step_reads_is_the_rows():
    assert crossings(statistics, spec(8, 1000, dtype=pt.float32), guard=False, reads_max=True)


@pt.kernel("m d, n d, n d -> m d")
def decode(q, k, v, y):
    m = pt.index("m")
    top, total, acc = -math.inf, 0.0, pt.zeros(("d",), pt.float32)
    for n in pt.steps("n"):
        s = pt.sum(k[n, :] * q[m, :], 1)
        new = pt.maximum(top, pt.max(s))
        p, alpha = pt.exp(s - new), pt.exp(top - new)
        total, acc, top = total * alpha + pt.sum(p), acc * alpha + pt.sum(p[:, None] * v[n, :], 0), new
    y[m, :] = acc / total


@pytest.mark.parametrize("target", TARGETS)
def test_attention_without_a_dot(target):
    specs = [spec(300, 16, dtype=pt.float32)] * 3
    assert named(
        specialised(decode, specs, target, tile={"n": 128}, warps=4, stages=1).scheduled_program, "thread_broadcast"
    )
    x = normal(300, 16)
    agree(decode, target, x[:2], x, x[::-1].copy(), schedule=pt.Schedule(tile={"n": 128}, warps=4, stages=1))


@pt.kernel("m n -> m")
def weighed_by_a_row(x, y, *, by):
    m = pt.index("m")
    top, total = -math.inf, 0.5
    for n in pt.steps("n", size=256):
        peak = pt.max(x[m, n])
        new = pt.maximum(top, peak)
        weight = {"peak": peak, "top": pt.tanh(top), "total": total}[by]
        top, total = new, total * pt.exp(top - new) + pt.sum(pt.exp(x[m, n] - new) * weight)
    y[m] = total


@pytest.mark.parametrize("by", ["peak", "top", "total"])
def test_weights_that_read_the_whole_row_keep_its_max(by):
    agree(weighed_by_a_row, "sm_90a", normal(2, 700), schedule=pt.Schedule(warps=4, stages=1), by=by)


@pt.kernel("m n -> m")
def peaks(x, y, length: int):
    m = pt.tile("m")
    y[m] = pt.max(pt.abs(x[m, pt.span("n").narrow(stop=length)]), 1)


@pytest.mark.parametrize("length", [0, 1, 90])
def test_a_max_of_magnitudes_needs_no_mask(length):
    x = normal(3, 100)
    assert not named(specialised(peaks, [x, length], tile={"m": 2}).scheduled_program, "mask")
    agree(peaks, "sm_90a", x, length, schedule=pt.Schedule(tile={"m": 2}))


@pt.kernel("m n -> m")
def merged_log_sum_exp(x, y):
    m = pt.tile("m")
    top, total = pt.full((m, 1), -math.inf, pt.float32), pt.zeros((m, 1), pt.float32)
    for n in pt.steps("n"):
        peak = pt.max(x[m, n], 1, keepdims=True)
        own = pt.sum(pt.exp(x[m, n] - peak), 1, keepdims=True)
        new = pt.maximum(peak, top)
        top, total = new, own * pt.exp(peak - new) + pt.exp(top - new) * total
    y[m] = (top + pt.log(total))[:, 0]


def test_a_step_may_start_from_its_own_max():
    assert not crossings(merged_log_sum_exp, spec(8, 1000, dtype=pt.float32))
    for length in (700, 3, 0):
        agree(merged_log_sum_exp, "sm_90a", hostile_rows()[[0, 2, 3, 4, 5, 6], :length])
