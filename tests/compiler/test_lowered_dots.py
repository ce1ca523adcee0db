"""Dots give the interpreter's result under every kind of schedule."""

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile import Schedule
from pantile.runtime.inspection import observe

BF16 = ml_dtypes.bfloat16


@pt.kernel("m k, k n -> m n: result")
def matmul(a, b, c, *, result=pt.float32, precision="exact"):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32 if a.dtype.is_float else pt.int32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[k, n], acc, precision=precision)
    c[m, n] = acc


def small_integers(shape, dtype, seed, order="C"):
    """Sums of these are exact in every dtype, so any difference is a fault."""
    return np.asarray(np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype), order=order)


def check(schedule, m, n, k, *, dtype=BF16, orders="CF", result=pt.float32, target="sm_90a", **constants):
    a, b = small_integers((m, k), dtype, 0, orders[0]), small_integers((k, n), dtype, 1, orders[1])
    with pt.simulate(target):
        got = matmul.using(schedule)(a, b, result=result, **constants)
    expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32).astype(result.numpy)
    np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))


def tiles(m, n, k, **rest):
    return Schedule(tile={"m": m, "n": n, "k": k}, **rest)


SCHEDULES = {
    "default": Schedule(),
    "large": tiles(128, 256, 64, warps=8, stages=4, cluster={"m": 2}, persistent=True),
    "stored over the rings": tiles(128, 256, 64, warps=8, stages=4, cluster={"m": 2}, persistent=False),
    "stored some rows at a time": tiles(240, 128, 64, warps=8, stages=4, persistent=True),
    "cluster along n": tiles(128, 64, 64, warps=8, stages=3, cluster={"n": 2}, persistent=False),
    "two blocks of rows": tiles(128, 64, 32, warps=4, stages=2, persistent=True, group=2),
    "columns split": tiles(64, 128, 16, warps=8, stages=1),
    "odd sizes": tiles(192, 80, 48, warps=12, stages=3),
    "balanced": tiles(64, 64, 64, warps=4, stages=2, persistent=True, balance="m"),
    "turns": tiles(128, 64, 64, warps=8, stages=3, turns=True),
    "no loader": tiles(64, 64, 64, warps=4, stages=3, loader=False),
    "no pipeline": tiles(64, 64, 32, warps=4, stages=1, loader=False),
    "warp instructions": tiles(32, 64, 32, warps=4, stages=2),
    "warp instructions, no loader": tiles(48, 32, 32, warps=2, stages=3, loader=False),
    "no instruction fits": tiles(8, 12, 24, warps=1, stages=1),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(name):
    size = 40 if name == "no instruction fits" else 264
    check(SCHEDULES[name], size, size // 2 + 4 if size > 40 else size, 136, result=pt.bfloat16)


@pytest.mark.parametrize("orders", ["CC", "FC", "FF"])
@pytest.mark.parametrize("name", ["large", "columns split", "odd sizes", "warp instructions"])
def test_transposed_operands(name, orders):
    check(SCHEDULES[name], 136, 136, 72, orders=orders)


@pytest.mark.parametrize("shape", [(1, 1, 1), (65, 33, 47), (130, 8, 0), (64, 64, 8)])
def test_odd_and_empty_sizes(shape):
    check(SCHEDULES["two blocks of rows"], *shape)


@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("rows", [32, 64])
@pytest.mark.parametrize(
    ("dtype", "result", "precision"),
    [
        (np.float16, pt.float16, "exact"),
        (np.float32, pt.float32, "exact"),
        (np.float32, pt.float32, "tf32"),
        (np.int8, pt.int32, "exact"),
        (ml_dtypes.float8_e4m3fn, pt.float32, "exact"),
    ],
)
def test_dtypes(dtype, result, precision, rows, orders):
    schedule = tiles(rows, 64, 32, warps=4, stages=2)
    check(schedule, 80, 80, 80, dtype=dtype, result=result, precision=precision, orders=orders)


@pt.kernel("m d, n d, n d -> m d: float32")
def softmax_dot(q, k, v, out):
    m, d = pt.tile("m"), pt.span("d")
    queries = q[m, d]
    top, total, acc = pt.full((m, 1), -np.inf, pt.float32), pt.zeros((m, 1), pt.float32), pt.zeros((m, d), pt.float32)
    for n in pt.steps("n"):
        s = pt.dot(queries, k[n, d].T)
        new = pt.maximum(top, pt.max(s, 1, keepdims=True))
        p, shrink = pt.exp2(s - new), pt.exp2(top - new)
        top, total = new, total * shrink + pt.sum(p, 1, keepdims=True)
        acc = pt.dot(p.astype(v.dtype), v[n, d], acc * shrink)
    out[m, d] = acc / total


@pytest.mark.parametrize("keys", [8, 200])
@pytest.mark.parametrize(
    "options",
    [
        {"warps": 8},
        {"warps": 8, "overlap": True},
        {"warps": 8, "overlap": True, "turns": True, "persistent": True},
        {"warps": 4, "overlap": True, "stages": 1},
        {"warps": 8, "loader": False},
        {"warps": 2, "loader": False},
    ],
    ids=str,
)
def test_chained_dots(options, keys):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(rows, 64)).astype(np.float16) for rows in (300, keys, keys))
    kernel = softmax_dot.using(Schedule(**{"tile": {"m": 128, "n": 48}, "stages": 2, **options}))
    with pt.simulate("sm_90a"):
        got = kernel(q, k, v)
    np.testing.assert_allclose(got, softmax_dot(q, k, v), atol=2e-3)


@pt.kernel("m d, n d, n d -> m d: float32", schedule=Schedule(tile={"m": 64, "n": 32}, warps=2))
def decayed_dot(q, k, v, out):
    m, d = pt.tile("m"), pt.span("d")
    top, acc = pt.zeros((m, 1), pt.float32), pt.zeros((m, d), pt.float32)
    for n in pt.steps("n"):
        s = pt.dot(q[m, d], k[n, d].T)
        acc = pt.dot(s.astype(v.dtype), v[n, d], acc * top)
        top = pt.max(s, 1, keepdims=True)
    out[m, d] = acc


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_loop_carries_a_tile_between_dots_of_two_layouts(target):
    """Only the second dot has a matrix instruction. Their layouts reach the row max from opposite sides."""
    q, k = small_integers((64, 32), np.float32, 0), small_integers((64, 32), np.float32, 1)
    v = small_integers((64, 32), np.float16, 2)
    with pt.simulate(target):
        got = decayed_dot(q, k, v)
    first, second = np.hsplit(q @ k.T, 2)
    np.testing.assert_array_equal(got, first @ v[:32] * first.max(1, keepdims=True) + second @ v[32:])


def test_a_schedule_that_does_not_fit_is_refused():
    spec = pt.TensorSpec((512, 512), pt.bfloat16)
    with pytest.raises(pt.CompileError, match="bytes of shared memory"):
        matmul.using(tiles(128, 256, 64, warps=8, stages=8)).compile(spec, spec, target="sm_90a").source  # noqa: B018


@pytest.mark.parametrize("target", ["sm_80", "sm_120"])
@pytest.mark.parametrize("k", [0, 16, 200])
def test_a_step_leaves_its_last_instructions_to_the_next(target, k):
    check(tiles(64, 64, 64, warps=4, stages=3), 72, 72, k, target=target)


@pt.kernel("m k, k n -> m n: float32 = 0")
def added_up(a, b, c):
    m, n, k = pt.tile("m n k")
    pt.atomic_add(c, (m, n), pt.dot(a[m, k], b[k, n]))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_atomics_on_whole_and_cut_dots(target, order):
    a, b = small_integers((72, 64), BF16, 0), small_integers((64, 43), BF16, 1)
    c = np.empty((72, 43), np.float32, order=order)
    with pt.simulate(target):
        added_up.using(tiles(64, 32, 32, warps=2))(a, b, out=c)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@pt.kernel("m k, k n, m n! ->", schedule=tiles(128, 64, 64, warps=8))
def added_to(a, b, c):
    m, n, k = pt.tile("m n k")
    pt.atomic_add(c, (m, n), pt.dot(a[m, k], b[k, n]))


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_tma_adds_narrow_floats(dtype):
    a, b, c = (small_integers(shape, dtype, 0) for shape in [(136, 8), (8, 72), (136, 72)])
    expected = c.astype(np.float32) + a.astype(np.float32) @ b.astype(np.float32)
    assert "cp.reduce.async" in added_to.compile(a, b, c, target="sm_90a").source
    with pt.simulate("sm_90a"):
        added_to(a, b, c)
    np.testing.assert_array_equal(c.astype(np.float32), expected)


@pt.kernel("m d, n d -> m j")
def folded_scores(q, k, y):
    m = pt.tile("m")
    rows, best = pt.maximum(q[m, :], -1).astype(q.dtype), pt.full((m, pt.span("j").size), -1e4, pt.float32)
    for n in pt.steps("n", size=pt.span("j").size):
        best = pt.maximum(best, pt.dot(rows, k[n, :].T))
    y[m, :] = best


@pytest.mark.parametrize(
    ("m", "d", "columns", "held"), [(64, 256, 64, True), (128, 64, 32, True), (64, 256, 128, False)], ids=str
)
def test_a_narrow_dot_holds_some_of_its_left_operand(m, d, columns, held):
    q, k = small_integers((100, d), BF16, 0), small_integers((3 * columns, d), BF16, 1)
    kernel = folded_scores.using(Schedule(tile={"m": m, "d": d, "j": columns}, warps=8, stages=2, loader=True))
    with pt.simulate("sm_90a"), observe() as launches:
        found = kernel(q, k, out=np.empty((100, columns), np.float32))
    expected = (np.maximum(q.astype(np.float32), -1) @ k.astype(np.float32).T).reshape(100, 3, columns).max(1)
    np.testing.assert_array_equal(found, expected)
    mmas = [op for op in launches[0].lowered_program.body.walk() if op.name == "wgmma"]
    assert [op.operands[0].dtype is pt.bfloat16 for op in mmas] == [True] * held + [False]
