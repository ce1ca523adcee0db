"""`pt.sort` and `pt.argsort` agree with a stable sort in NumPy, bit for bit, wherever they run."""

import numpy as np
import pytest
from tests.language.places import EVERYWHERE, run

import pantile as pt
from pantile.ir.dtypes import BY_NAME, convert, limits


@pt.kernel("m n -> m n, m n: int32")
def sort_rows(x, values, indices, *, descending=False):
    m = pt.tile("m")
    tile = x[m, :]
    values[m, :], indices[m, :] = pt.sort(tile, descending=descending), pt.argsort(tile, descending=descending)


@pt.kernel("m n -> m n")
def sort_values(x, values, *, descending=False):
    m = pt.tile("m")
    values[m, :] = pt.sort(x[m, :], descending=descending)


@pt.kernel("m n -> m n: int32")
def rank_columns(x, indices):
    n = pt.tile("n")
    indices[:, n] = pt.argsort(x[:, n], 0)


@pt.kernel("m n -> m k, m k: int32", outputs=lambda x, k: [(x.shape[0], k)] * 2)
def top_k(x, values, indices, *, k):
    m = pt.tile("m")
    tile = x[m, :]
    values[m, :], indices[m, :] = pt.sort(tile, descending=True)[:, :k], pt.argsort(tile, descending=True)[:, :k]


@pt.kernel("m n -> m 8")
def running_top(x, y):
    m = pt.tile("m")
    best = pt.full((m, 8), -np.inf)
    for n in pt.steps("n"):
        best = pt.sort(pt.concatenate([best, x[m, n].pad(-np.inf, 1)], 1), descending=True)[:, :8]
    y[m, :] = best


def awkward(dtype, *shape):
    """With many ties, and the dtype's extremes."""
    rng = np.random.default_rng(0)
    if dtype.is_float:
        special = np.float32([0, -0.0, np.nan, np.inf, -np.inf, 1e-42, -1e-42]).astype(dtype.numpy)
        usual = convert(rng.integers(-40, 40, shape) / 4, dtype)
    else:
        special = np.array([*limits(dtype), 0], dtype.numpy)
        usual = rng.integers(-40, 40, shape).astype(dtype.numpy)
    return np.where(rng.random(shape) < 0.3, rng.choice(special, shape), usual)


def stable_order(x, descending=False):
    """By Python's own sort, which keeps ties in order either way."""

    def key(number):
        return (1, 0) if number != number else (0, number)

    rows = (x if x.dtype.kind in "biu" else x.astype(np.float64)).tolist()
    orders = [sorted(range(len(row)), key=lambda i, row=row: key(row[i]), reverse=descending) for row in rows]
    return np.array(orders, np.int32).reshape(x.shape)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def check_rows(place, x, descending, **schedule):
    order = stable_order(x, descending)
    values, indices = run(place, sort_rows.using(pt.Schedule(**schedule)), x, descending=descending)
    np.testing.assert_array_equal(indices, order)
    assert_same_bits(values, np.take_along_axis(x, order, 1))
    assert_same_bits(run(place, sort_values.using(pt.Schedule(**schedule)), x, descending=descending), values)


@pytest.mark.parametrize("place", ["cpu", "sm_90a"])
@pytest.mark.parametrize("dtype", BY_NAME.values(), ids=str)
def test_every_dtype(place, dtype):
    check_rows(place, awkward(dtype, 2, 29), descending=len(dtype.name) % 2 == 0, tile={"m": 2}, warps=1)


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize(
    ("length", "rows", "warps", "descending"),
    [(1, 4, 1, False), (150, 2, 4, True), (700, 1, 3, False), (1024, 1, 2, True)],
)
def test_any_length(place, length, rows, warps, descending):
    check_rows(place, awkward(pt.float32, rows + 1, length), descending, tile={"m": rows}, warps=warps)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
def test_nothing_to_sort(shape):
    check_rows("sm_90a", np.zeros(shape, np.float32), False, tile={"m": 2})


@pytest.mark.parametrize("length", [19, 250])
def test_a_length_with_a_large_odd_factor(length):
    kernel = pt.kernel(f"m {length} -> m {length}, m {length}: int32")(sort_rows.__wrapped__)
    x = awkward(pt.bfloat16, 1, length)
    values, indices = run("sm_80", kernel.using(pt.Schedule(tile={"m": 1})), x)
    np.testing.assert_array_equal(indices, stable_order(x))
    assert_same_bits(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("place", EVERYWHERE)
def test_down_columns(place):
    x = awkward(pt.float16, 45, 20)
    np.testing.assert_array_equal(run(place, rank_columns.using(pt.Schedule(tile={"n": 16})), x), stable_order(x.T).T)


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize(("length", "k"), [(600, 1), (600, 5), (600, 50), (512, 200), (100, 8)])
def test_top_k(place, length, k):
    x = awkward(pt.float32, 1, length)
    values, indices = run(place, top_k.using(pt.Schedule(tile={"m": 1}, warps=2)), x, k=k)
    np.testing.assert_array_equal(indices, stable_order(x, True)[:, :k])
    assert_same_bits(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("place", EVERYWHERE)
def test_a_running_top_k_does_not_depend_on_its_steps(place):
    x = np.random.default_rng(0).standard_normal((3, 150), np.float32)
    found = run(place, running_top.using(pt.Schedule(tile={"m": 4, "n": 64})), x)
    np.testing.assert_array_equal(found, -np.sort(-x)[:, :8])


def test_a_long_sort_is_short_code_that_meets_in_shared_memory_only_across_warps():
    def lowered(length, rows):
        schedule = pt.Schedule(tile={"m": rows}, warps=4)
        return sort_values.using(schedule).compile(pt.TensorSpec((64, length), pt.int32), target="sm_90a").lowered

    assert "store_shared" not in lowered(128, 4)
    assert lowered(4096, 1).count("shuffle(") == 1


def test_a_row_that_is_loaded_twice_is_sorted_once():
    @pt.kernel("m n -> m n, m n: int32")
    def twice(x, values, indices):
        m = pt.index("m")
        values[m, :], indices[m, :] = pt.sort(x[m, :]), pt.argsort(x[m, :])

    assert twice.compile(pt.TensorSpec((4, 32), pt.float32), target="sm_90a").scheduled.count("= sort(") == 1


def test_a_tpu_refuses_at_the_line():
    with pytest.raises(pt.CompileError, match="TPU kernel cannot sort") as caught:
        sort_values.compile(pt.TensorSpec((8, 100), pt.float32), target="tpu_v5e").source  # noqa: B018
    assert "pt.sort" in caught.value.location.show()
