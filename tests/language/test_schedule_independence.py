"""A kernel whose result would depend on its schedule is refused, at its line. Right kernels are not."""

import contextlib
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tests.language.refusals import RNG, assert_refused, cases, inputs_of, kernel_of

import pantile as pt

DEPENDENT, RIGHT = [], []
depends, gives = cases(DEPENDENT), cases(RIGHT)


@depends("n")
def softmax_of_a_tile(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    e = pt.exp(x[m, n])
    y[m, n] = e / pt.sum(e, 1, keepdims=True)  # here


@depends("n")
def sum_of_a_tile(x, y):
    "m n -> m"
    m, n = pt.tile("m n")
    y[m] = pt.sum(x[m, n], 1)  # here


@depends("n")
def added_without_an_atomic(x, y):
    "m n -> m = 0"
    m, n = pt.tile("m n")
    y[m] += pt.sum(x[m, n], 1)  # here


@depends("n")
def rare_event(x, y):
    "m n -> m"
    m, n = pt.tile("m n")
    y[m] = pt.any(x[m, n] > 1e6, 1)  # here


@depends("n")
def zeroed_for_a_nan(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = pt.where(pt.any(pt.isnan(x[m, n]), 1, keepdims=True), 0, x[m, n])  # here


@depends("n")
def skipped_for_an_infinity(x, y):
    "n -> n = 0"
    n = pt.tile("n")
    if not pt.any(abs(x[n]) == math.inf):  # here
        y[n] = x[n]


@depends("n")
def nan_of_the_last_step(x, y):
    "m n -> m"
    m = pt.tile("m")
    found = pt.zeros((m,), pt.bool_)
    for n in pt.steps("n"):
        found = pt.any(pt.isnan(x[m, n]), 1)  # here
    y[m] = found


@depends("n")
def wholly_masked_tile(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = pt.where(pt.max(x[m, n], 1, keepdims=True) == -math.inf, 1, pt.exp(x[m, n]))  # here


@depends("n")
def tile_of_zeros(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = pt.where(pt.any(x[m, n] != 0, 1, keepdims=True), x[m, n] + 1, 0)  # here


@depends("n")
def clipped_by_the_norm_of_a_tile(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * pt.minimum(1, 1000 / pt.sqrt(pt.sum(x[m, n] ** 2, 1, keepdims=True)))  # here


@depends("n")
def clipped_by_the_peak_of_a_tile(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = x[n] * 448 / pt.maximum(pt.max(abs(x[n])), 448)  # here


@depends("n")
def cumsum_of_a_tile(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = pt.cumsum(x[n])  # here


@depends("n")
def cumsum_of_a_step(x, y):
    "m n -> m n"
    m = pt.tile("m")
    for n in pt.steps("n"):
        y[m, n] = pt.cumsum(x[m, n])  # here


@depends("n")
def argmax_of_a_tile(x, y):
    "m n -> m: int32 = 0"
    m, n = pt.tile("m n")
    pt.atomic_max(y, m, n.start + pt.argmax(x[m, n], 1))  # here


@depends("k")
def dot_of_a_tile(a, b, c):
    "m k, k n -> m n"
    m, n, k = pt.tile("m n k")
    c[m, n] = a[m, k] @ b[k, n]  # here


@depends("k")
def last_step_wins(a, b, c):
    "m k, k n -> m n"
    m, n = pt.tile("m n")
    for k in pt.steps("k"):
        c[m, n] = a[m, k] @ b[k, n]  # here


@depends("k")
def activation_in_the_loop(a, b, c):
    "m k, k n -> m n"
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n))
    for k in pt.steps("k"):
        acc = pt.maximum(pt.dot(a[m, k].astype(pt.bfloat16), b[k, n].astype(pt.bfloat16), acc), 0)  # here
    c[m, n] = acc


@depends("n")
def mean_of_means(x, y):
    "m n -> m"
    m, steps = pt.tile("m"), 0
    total = pt.zeros((m,))
    for n in pt.steps("n"):
        total, steps = total + pt.sum(x[m, n], 1) / n.extent, steps + 1  # here
    y[m] = total / steps


@depends("n")
def softmax_without_rescaling(x, y):
    "m n -> m"
    m = pt.tile("m")
    row_max, total = pt.full((m,), -math.inf), pt.zeros((m,))
    for n in pt.steps("n"):
        row_max = pt.maximum(row_max, pt.max(x[m, n], 1))  # here
        total += pt.sum(pt.exp(x[m, n] - row_max[:, None]), 1)
    y[m] = row_max + pt.log(total)


@depends("n")
def counted_steps(x, y):
    "n -> ()"
    total = 0.0
    for _ in pt.steps("n"):  # here
        total += 1
    y[()] = total


@depends("n")
def first_of_a_tile(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = x[n] - x[n][0]  # here


@depends("n")
def last_of_a_tile(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = x[n] - x[n][-1]  # here


@depends("n")
def slice_of_a_span(x, y):
    "n -> n = 0"
    n = pt.tile("n")[:32]  # here
    y[n] = x[n]


@depends("n")
def local_positions(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = x[n] + pt.uniform(7, pt.arange(n))  # here


@depends("n")
def size_of_a_tile(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = x[n] / n.size  # here


@depends("n")
def start_of_a_tile(x, y):
    "n -> n"
    n = pt.tile("n")
    y[n] = x[n] + n.start  # here


@depends("n")
def scale_of_a_block(x, scales, y):
    "n, s -> n"
    n = pt.tile("n")
    y[n] = x[n] * scales[n.start // 128]  # here


@depends("n")
def size_of_a_bucket(x, y):
    "m n -> m"
    m = pt.tile("m")
    y[m] = pt.sum(x[m, :], 1) / x[m, :].shape[1]  # here


@depends("n")
def padding_that_counts(x, y):
    "n -> () = 0"
    n = pt.tile("n")
    pt.atomic_add(y, (), pt.sum(pt.exp(x[n].pad(0))))  # here


@depends("n")
def added_by_every_tile(x, bias, y):
    "m n, m -> m = 0"
    m, n = pt.tile("m n")
    pt.atomic_add(y, m, pt.sum(x[m, n], 1) + bias[m])  # here


@depends("n")
def shifted_in_place(x):
    "n! ->"
    n = pt.tile("n")
    x[n] = x[n + 1]  # here


@depends("m")
def two_spans_of_one_dimension(x, y):
    "m -> m m"
    i, j = pt.tile("m m")
    y[i, j] = x[i] * x[j]  # here


@depends("m")
def sum_of_a_ragged_tile(x, ends, y):
    "m, g: int32 -> g"
    group, m = pt.ragged(ends, "m")
    if m.extent > 0:
        y[group] = pt.sum(x[m])  # here


@depends("k")
def integer_activation_in_the_loop(a, b, c):
    "m k: int32, k n: int32 -> m n"
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.int32)
    for k in pt.steps("k"):
        acc = pt.maximum(pt.dot(a[m, k], b[k, n], acc), 0)  # here
    c[m, n] = acc


@depends("n")
def beside_a_counter(x, y, count, ranks):
    "n -> n, (): int32 = 0, n: int32"
    n = pt.tile("n")
    ranks[n] = pt.atomic_add(count, (), 1)
    y[n] = x[n] - pt.max(x[n])  # here


@depends("n")
def scale_of_a_tile_in_fp8(x, y):
    "m n -> m n: float8_e4m3fn"
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] * 448 / pt.max(abs(x[m, n]), 1, keepdims=True)  # here


@depends("n")
def count_of_a_rare_token(x, y):
    "m n: int32 -> m n"
    m, n = pt.tile("m n")
    y[m, n] = pt.cumsum(x[m, n] == 50256)  # here


@depends("n")
def padding_of_a_dimension_that_is_also_stepped(x, y):
    "m n -> m"
    m = pt.tile("m")
    total = pt.sum(x[m, :].pad(1), 1)
    for n in pt.steps("n"):
        total += pt.sum(x[m, n], 1)  # here
    y[m] = total


@depends("[mn]")
def causal_by_tiles(x, y):
    "m n -> m n = 0"
    m, n = pt.tile("m n")
    if n.start <= m.start:  # here
        y[m, n] = x[m, n]


@pytest.mark.parametrize(("function", "name"), DEPENDENT)
@pytest.mark.parametrize("n", [3, 40, 8200])
def test_a_result_that_depends_on_a_free_tile_is_refused(function, name, n):
    assert_refused(function, f"depends on the tile size of {name}, which it leaves to the schedule", n=n)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@gives(lambda x: x.sum(1))
def atomic_sums(x, y):
    "m n -> m = 0"
    m, n = pt.tile("m n")
    pt.atomic_add(y, m, pt.sum(x[m, n], 1))


@gives(softmax)
def online_softmax(x, y):
    "m n -> m n"
    m = pt.tile("m")
    row_max, total = pt.full((m, 1), -math.inf), pt.zeros((m, 1))
    for n in pt.steps("n"):
        new = pt.maximum(row_max, pt.max(x[m, n], 1, keepdims=True))
        row_max, total = new, total * pt.exp(row_max - new) + pt.sum(pt.exp(x[m, n] - new), 1, keepdims=True)
    for n in pt.steps("n"):
        y[m, n] = pt.exp(x[m, n] - row_max) / total


@gives(lambda x: softmax(x) @ x.T.clip(-448, 448))
def guarded_online_softmax(x, y):
    "m n -> m m"
    m = pt.tile("m")
    row_max, total, acc = pt.full((m, 1), -math.inf), pt.zeros((m, 1)), pt.zeros((m, pt.span("m")))
    for n in pt.steps("n"):
        new = pt.maximum(row_max, pt.max(x[m, n], 1, keepdims=True))
        base = pt.where(new == -math.inf, 0, new)
        weights, decay = pt.exp(x[m, n] - base), pt.exp(row_max - base)
        values = pt.minimum(pt.maximum(x[:, n].T, -448), 448)
        row_max, total, acc = new, total * decay + pt.sum(weights, 1, keepdims=True), acc * decay + weights @ values
    y[m, :] = pt.where(total == 0, 0, acc / total)


@gives(lambda x: x.mean(1))
def mean_of_the_finite(x, y):
    "m n -> m"
    m = pt.tile("m")
    total, count = pt.zeros((m,)), pt.zeros((m,))
    for n in pt.steps("n"):
        finite = ~pt.isnan(x[m, n]) & (abs(x[m, n]) < math.inf)
        total, count = total + pt.sum(pt.where(finite, x[m, n], 0), 1), count + pt.sum(finite, 1)
    y[m] = pt.where(count == 0, 0, total / count)


@gives(lambda x: x @ x.T)
def skipping_tiles_of_zeros(x, y):
    "m n -> m m"
    i, j = pt.tile("m m")
    acc = pt.zeros((i, j))
    for n in pt.steps("n"):
        if pt.any(x[i, n] != 0):
            acc = pt.dot(x[i, n], x[j, n].T, acc)
    y[i, j] = acc


@gives(lambda x: x.var(1))
def welford(x, y):
    "m n -> m"
    m, count = pt.tile("m"), 0
    mean, squares = pt.zeros((m,)), pt.zeros((m,))
    for n in pt.steps("n"):
        own = pt.sum(x[m, n], 1) / n.extent
        gap, both = own - mean, count + n.extent
        squares += pt.sum((x[m, n] - own[:, None]) ** 2, 1) + gap * gap * count * n.extent / both
        mean, count = mean + gap * n.extent / both, both
    y[m] = squares / count


@gives(lambda x: x.cumsum(1))
def carried_cumsum(x, y):
    "m n -> m n"
    m = pt.tile("m")
    carry = pt.zeros((m, 1))
    for n in pt.steps("n"):
        y[m, n] = cum = pt.cumsum(x[m, n]) + carry
        carry = cum[:, -1:]


@gives(lambda x: x.argmax(1))
def running_argmax(x, y):
    "m n -> m: int32"
    m = pt.tile("m")
    best, place = pt.full((m,), -math.inf), pt.zeros((m,), pt.int32)
    for n in pt.steps("n"):
        row_max = pt.max(x[m, n], 1)
        best, place = pt.maximum(best, row_max), pt.where(row_max > best, n.start + pt.argmax(x[m, n], 1), place)
    y[m] = place


@gives(lambda x: x.sum(1))
def split_sums(x, parts, y):
    "m n, p -> m = 0"
    _, columns = pt.split("n", over="p")
    m = pt.tile("m")
    lanes = pt.zeros((m, pt.tile_size("n")))
    for n in pt.steps(columns):
        lanes += x[m, n]
    pt.atomic_add(y, m, pt.sum(lanes, 1))


@gives(lambda x: x.sum(1) + 1)
def added_by_the_first_tile(x, y):
    "m n -> m = 0"
    m, n = pt.tile("m n")
    pt.atomic_add(y, m, pt.sum(x[m, n], 1) + (1.0 if n.start == 0 else 0.0))


@gives(lambda x: np.diff(x, axis=1, append=0))
def shifted_spans(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = x[m, n + 1] - x[m, n]


@gives(lambda x: np.tril(x @ x.T))
def gram(x, y):
    "m n -> m m = 0"
    i, j = pt.tile("m m")
    if j.start < i.stop:
        y[i, j] = pt.where(j.index <= i.index[:, None], x[i, :] @ x[j, :].T, 0)


@gives(lambda x: x + np.arange(x.shape[1]))
def positions_by_hand(x, y):
    "m n -> m n"
    m, n = pt.tile("m n")
    y[m, n] = x[m, n] + (n.start + pt.arange(n.size))


@gives(lambda x: np.where(np.sort(x[0] <= 0), 0, np.concatenate([x[0][x[0] > 0], x[0][x[0] <= 0]])))
def compaction(x, y):
    "m n -> n = 0"
    count = 0
    for n in pt.steps("n"):
        kept = x[0, n] > 0
        y[pt.where(kept, count + pt.cumsum(kept) - 1, -1)] = x[0, n]
        count += pt.sum(kept)


@gives(lambda x: x.sum())
def sum_of_everything(x, y):
    "m n -> 1 = 0"
    m, n = pt.tile("m n")
    pt.atomic_add(y, 0, pt.sum(x[m, n]))


@gives(lambda x: x[:, :2] * x[:, 2:4])
def output_of_another_name(x, y):
    "m n -> m 2"
    m = pt.tile("m")
    y[m, :] = x[m, :2] * x[m, :][:, 2:4]


@pytest.mark.parametrize(("function", "reference"), RIGHT)
def test_right_kernels_are_taken(function, reference):
    arrays = inputs_of(function, m=9, n=37)
    for machine, tile in ((contextlib.nullcontext(), {}), (pt.simulate(), {"m": 4, "n": 16})):
        with machine:
            found = kernel_of(function).using(pt.Schedule(tile=tile))(*arrays)
        assert_allclose(found, reference(arrays[0]), rtol=1e-4, atol=1e-5)


def test_a_tile_that_the_kernel_fixes_is_kept():
    x = RNG.standard_normal((3, 40), np.float32)
    wanted = np.concatenate([softmax(x[:, first : first + 16]) for first in (0, 16, 32)], 1)
    blocks = kernel_of(softmax_of_a_tile, pt.Schedule(tile={"m": 2, "n": 16}))
    for machine in (contextlib.nullcontext, pt.simulate):
        with machine():
            for kernel in (blocks, blocks.using(pt.Schedule(tile={"m": 1}, warps=1)), blocks.using(None)):
                assert_allclose(kernel(x), wanted, rtol=1e-5)
            with pytest.raises(pt.CompileError, match="fixes at 16, so another schedule cannot make it 32"):
                blocks.using(pt.Schedule(tile={"n": 32}))(x)
            with pytest.raises(pt.CompileError, match="leaves to the schedule"):
                kernel_of(softmax_of_a_tile).using(pt.Schedule(tile={"n": 64}))(x)


def test_programs_do_not_overwrite_each_other_whoever_sizes_them():
    @pt.kernel("h n -> n")
    def last_head(x, y):
        h, n = pt.index("h"), pt.tile("n", size=8)
        y[n] = x[h, n]

    sums = kernel_of(sum_of_a_tile, pt.Schedule(tile={"n": 16}))
    assert sums(np.ones((2, 16), np.float32)).tolist() == [16, 16]
    assert last_head(np.ones((1, 2), np.float32)).tolist() == [1, 1]
    for kernel, dim in ((sums, "n"), (last_head, "h")):
        with pytest.raises(pt.CompileError, match=f"every program along {dim} writes a value of its own"):
            kernel(np.ones((2, 17), np.float32))


def test_a_thread_level_kernel_keeps_the_tile_that_it_assumes():
    @pt.kernel("n -> n", threads=32)
    def copy(x, y):
        i = pt.tile("n").start + pt.thread.id()
        if i < pt.size("n"):
            y[i] = x[i]

    x = np.arange(70, dtype=np.float32)
    with pt.simulate():
        assert_array_equal(copy(x), x)
        with pytest.raises(pt.CompileError, match="fixes at 32, so another schedule cannot make it 64"):
            copy.using(pt.Schedule(tile={"n": 64}))(x)


def test_a_function_that_the_library_calls_is_held_to_it_too():
    a = np.ones((4, 4), np.float32)
    with pytest.raises(pt.CompileError, match="depends on the tile size of n"):
        pt.ops.linear(a, a, activation=pt.function(lambda x: x - pt.max(x, -1, keepdims=True)))


def test_the_default_scheduler_does_not_settle_for_equal_tiles():
    @pt.kernel("m n -> m n")
    def square(x, y):
        m, n = pt.tile("m n")
        assert m.size == n.size, "square tiles"
        y[m, n] = x[m, n]

    with pytest.raises(pt.CompileError, match="square tiles"):
        square.compile(pt.TensorSpec((64, 64), pt.float32), target="sm_90a")
