"""What a kernel gets when it brings no schedule."""

from dataclasses import replace

import numpy as np
import pytest

import pantile as pt
from pantile.targets import TARGETS

X = pt.TensorSpec((4096, 4096), pt.bfloat16)
BYTES = pt.TensorSpec((4096, 4096), pt.float8_e4m3fn)


@pt.kernel("m k, n k, n k -> m n")
def gated(x, gate, up, y):
    m, n = pt.tile("m n")
    first, second = pt.zeros((m, n), pt.float32), pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        rows = x[m, k]
        first, second = pt.dot(rows, gate[n, k].T, first), pt.dot(rows, up[n, k].T, second)
    y[m, n] = pt.maximum(first, 0) * second


@pt.kernel("m k, n k -> m n: bfloat16")
def added_apart(a, b, c, *, strips):
    m, n = pt.tile("m n")
    parts = [n[i * n.size // strips : (i + 1) * n.size // strips] for i in range(strips)]
    sums = [pt.zeros((m, part), pt.float32) for part in parts]
    for k in pt.steps("k"):
        left = a[m, k]
        sums = [acc + pt.dot(left, b[part, k].T) for acc, part in zip(sums, parts, strict=True)]
    for acc, part in zip(sums, parts, strict=True):
        c[m, part] = acc


@pt.kernel("m 64, k 64, k 64 -> m 64")
def chained(q, keys, values, y):
    m = pt.tile("m")
    acc = pt.zeros((m, 64), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(pt.dot(q[m, :], keys[k, :].T).astype(q.dtype), values[k, :], acc)
    y[m, :] = acc


@pt.kernel("m n -> m")
def row_sums(x, y):
    m = pt.tile("m")
    acc = pt.zeros((m,), pt.float32)
    for n in pt.steps("n"):
        acc += pt.sum(x[m, n], 1)
    y[m] = acc


@pt.kernel("m n -> n m")
def transpose(x, y):
    m, n = pt.tile("m n")
    y[n, m] = x[m, n].T


def test_gemms_side_by_side_are_scheduled_as_one():
    built = gated.compile(X, X, X, target="sm_90a")
    tile = {"m": 128, "n": 128, "k": 64}
    wanted = pt.Schedule(tile=tile, warps=8, stages=4, loader=True, cluster={"m": 2}, persistent=True, group=8)
    assert built.schedule == wanted
    assert (built.resources.spill_bytes, built.resources.notices, built.slow_paths) == (0, (), [])


def test_that_schedule_is_right_on_an_odd_number_of_rows_of_tiles():
    schedule = gated.compile(X, X, X, target="sm_90a").schedule
    random = np.random.default_rng(0)
    x, gate, up = (random.integers(-1, 2, (rows, 72)).astype(np.float16) for rows in (300, 136, 136))
    with pt.simulate("sm_90a"):
        y = gated.using(schedule)(x, gate, up)
    np.testing.assert_array_equal(y, np.maximum(x @ gate.T, 0) * (x @ up.T))


def test_a_cluster_is_added_only_where_a_tile_was_left_open_and_there_are_waves():
    for tile, cluster in (({"k": 64}, {"m": 2}), ({"m": 128, "n": 128, "k": 64}, {})):
        assert gated.using(pt.Schedule(tile=tile)).compile(X, X, X, target="sm_90a").schedule.cluster == cluster
    wide = replace(TARGETS["sm_90a"], multiprocessors=1024)
    assert not gated.compile(X, X, X, target=wide).schedule.cluster


def test_a_gemm_of_a_gemm_is_not_persistent():
    head = pt.TensorSpec((4096, 64), pt.bfloat16)
    schedule = chained.compile(head, head, head, target="sm_90a").schedule
    assert (schedule.persistent, schedule.group, dict(schedule.cluster)) == (False, 1, {})


def test_nor_are_gemms_that_each_step_reduces():
    @pt.kernel("h m 64, h k 64, h k 64 -> h m")
    def scores(q, keys, values, y):
        h, m = pt.index("h"), pt.tile("m")
        total = pt.zeros((m,), pt.float32)
        for k in pt.steps("k"):
            total += pt.sum(pt.dot(q[h, m, :], keys[h, k, :].T) * pt.dot(q[h, m, :], values[h, k, :].T), 1)
        y[h, m] = total

    head = pt.TensorSpec((8, 4096, 64), pt.bfloat16)
    schedule = scores.compile(head, head, head, target="sm_90a").schedule
    assert (schedule.persistent, schedule.group) == (False, 1)


@pytest.mark.parametrize("strips", [1, 2])
def test_a_sum_that_is_kept_beside_the_accumulator_has_room(strips):
    built = added_apart.compile(BYTES, BYTES, strips=strips, target="sm_90a")
    assert built.schedule.tile == {"m": 128, "n": 128, "k": 128}
    assert built.resources.spill_bytes == 0


def test_tiles_lie_along_the_memory_of_the_largest_tensors():
    assert row_sums.compile(X, target="sm_90a").schedule.tile == {"m": 1, "n": 4096}
    assert transpose.compile(X, target="sm_90a").schedule.tile == {"m": 64, "n": 64}


def test_a_tile_for_no_dimension_gets_a_warning():
    with pytest.warns(UserWarning, match="transpose: the schedule has a tile for M, but the kernel has m, n"):
        transpose.using(pt.Schedule(tile={"M": 64})).compile(X, target="sm_90a")


@pt.kernel("m n -> m n")
def pieces(x, y, *, how):
    m, n = pt.tile("m"), pt.tile("n", multiple_of=2)
    if how == "gathered":
        y[m, n] = x[(m.start + pt.arange(m.size))[:, None], (n.start + pt.arange(n.size))[None, :]]
    elif how == "halved":
        for half in (n[: n.size // 2], n[n.size // 2 :]):
            y[m, half] = x[m, half]
    else:
        y[m, n] = pt.concatenate([x[m, n].pad(0, 1), x[m, n]], 1)[:, n.size :]


@pytest.mark.parametrize(("how", "rows"), [("gathered", 4), ("halved", 8), ("doubled", 2)])
def test_axes_that_are_computed_from_a_tile_count_at_their_real_size(how, rows):
    x = pt.TensorSpec((4096, 1024), pt.bfloat16)
    assert pieces.compile(x, how=how, target="sm_80").schedule.tile == {"m": rows, "n": 1024}


def test_axes_have_the_names_of_their_tiles():
    program = gated.compile(X, X, X, target="sm_90a").program
    names = {op.name: [axis.name for axis in op.result.type.axes] for op in program.body.walk() if len(op.results) == 1}
    assert (names["load"], names["transpose"], names["dot"], names["mul"]) == ([*"nk"], [*"kn"], [*"mn"], [*"mn"])
