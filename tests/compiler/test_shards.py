"""Long rows: held across a cluster, kept as they were loaded, and peeled or narrowed where they are misaligned."""

from dataclasses import replace

import numpy as np
import pytest
from tests.compiler.kernels import named, on_gpu, spec, specialised

import pantile as pt
from pantile.compiler import driver
from pantile.compiler.analysis.sharding import held_bytes
from pantile.runtime.inspection import record_call
from pantile.targets import find


@pt.kernel("m n, n -> m n, m: float32, m: int32")
def normalise(x, gain, y, peaks, places):
    m, n = pt.tile("m"), pt.span("n")
    row = x[m, n] * 3.0
    peak = pt.max(row, 1, keepdims=True)
    p = pt.exp2(row - peak)
    y[m, n] = p / pt.sum(p, 1, keepdims=True) * gain[n]
    peaks[m] = peak[:, 0]
    places[m] = pt.min(pt.where(row == peak, n.index, 1 << 30), 1)


@pt.kernel("m n -> m n, n: float32")
def centre(x, y, totals):
    n = pt.span("n")
    sums = pt.zeros((pt.tile_size("m"), n), pt.float32)
    for m in pt.steps("m"):
        row = x[m, n] - pt.max(x[m, n], 1, keepdims=True)
        y[m, n] = row
        sums += row
    totals[n] = pt.sum(sums, 0)


@pt.kernel("m n -> m n")
def running(x, y):
    m = pt.tile("m")
    y[m, :] = pt.cumsum(x[m, :], 1)


@pt.kernel("m n! ->")
def divide_by_first(x):
    m = pt.tile("m")
    x[m, :] = x[m, :] / x[m, 0][:, None]


@pt.kernel("c p, c -> c p")
def add_bias(x, bias, y):
    c, p = pt.tile("c p")
    y[c, p] = x[c, p] + bias[c][:, None]


def rows(m, n, dtype=np.float16):
    generator = np.random.default_rng(n)
    return generator.standard_normal((m, n)).astype(dtype), generator.uniform(1, 2, n).astype(dtype)


def sharded(kernel, count, m=1, warps=1, **fields):
    return kernel.using(pt.Schedule(**{"stages": 1, **fields}, tile={"m": m}, warps=warps, cluster={"n": count}))


def assert_normalised(found, x, gain):
    for got, expected in zip(found, normalise(x, gain), strict=True):
        np.testing.assert_allclose(got, expected, rtol=2e-3 if x.dtype == np.float16 else 1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("n", "dtype", "count", "fields"),
    [
        (1024, np.float16, 4, {}),
        (776, np.float32, 8, {"m": 2, "warps": 2}),
        (520, np.float16, 2, {"persistent": True}),
        (2051, np.float16, 4, {}),
        (2049, np.float32, 2, {"warps": 2}),
        (2055, np.float16, 1, {}),
    ],
)
def test_a_sharded_or_peeled_row_matches_the_interpreter(n, dtype, count, fields):
    x, gain = rows(5, n, dtype)
    with pt.simulate("sm_90a"):
        found = sharded(normalise, count, **fields)(x, gain)
    assert_normalised(found, x, gain)


def test_a_recomputed_product_is_rounded_as_it_was_for_its_max():
    x = (np.arange(2048, dtype=np.float32).reshape(2, -1) * 1e30).astype(pt.bfloat16.numpy)

    @pt.kernel("m n -> m: float32")
    def total(x, y):
        m = pt.tile("m")
        row = x[m, :] * 0.1
        y[m] = pt.sum(pt.exp2(row - pt.max(row, 1, keepdims=True)), 1)

    with pt.simulate("sm_90a"):
        found = sharded(total, 2)(x)
    np.testing.assert_array_equal(found, total(x))


@pytest.mark.parametrize("dtype", [pt.bfloat16, pt.float16])
def test_a_max_that_is_taken_in_16_bits_keeps_nan(dtype):
    @pt.kernel("m n -> m: float32")
    def row_max(x, y):
        m = pt.tile("m")
        y[m] = pt.max(x[m, :], 1)

    x = -np.abs(rows(3, 1000)[0]).astype(dtype.numpy)
    x[1, 777], x[2, 998] = np.nan, 5
    with pt.simulate("sm_90a"):
        peaks = sharded(row_max, 2)(x)
    np.testing.assert_array_equal(peaks, x.astype(np.float32).max(1))


@pytest.mark.parametrize("n", [2048, 2051])
def test_an_element_that_is_written_after_its_row_is_written_last(n):
    @pt.kernel("m n, m -> m n")
    def marked(x, columns, y):
        m = pt.tile("m")
        y[m, :] = x[m, :]
        y[m.index, columns[m]] = 99.0

    columns = np.array([0, 1, 2, 511, 512, 515, 1030, n - 1, n, -1, n - 1], np.int32)
    x, _ = rows(len(columns), n)
    with pt.simulate("sm_90a"):
        found = sharded(marked, 4)(x, columns)
    np.testing.assert_array_equal(found, np.where(np.arange(n) == columns[:, None], 99, x))


@pytest.mark.parametrize("fields", [{}, {"stages": 3, "split": {"m": 2}}])
def test_a_loop_reduces_across_the_cluster_in_every_step(fields):
    x = np.random.default_rng(0).integers(-99, 99, (11, 504)).astype(np.float16)
    with pt.simulate("sm_90a"):
        found = sharded(centre, 2, warps=2, **fields)(x)
    np.testing.assert_equal(found, centre(x))


def test_a_target_without_clusters_holds_the_row_in_one_block():
    x, gain = rows(2, 512)
    with pt.simulate("sm_80"):
        found = sharded(normalise, 4)(x, gain)
    assert_normalised(found, x, gain)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(running, "this scan needs elements of other blocks"), (divide_by_first, "what another writes of x")],
)
def test_what_cannot_be_sharded_is_refused(kernel, reason):
    with pt.simulate("sm_90a"), pytest.raises(pt.CompileError, match=f"'n' cannot be held across a cluster.*{reason}"):
        sharded(kernel, 2)(rows(2, 512)[0])


@pytest.mark.parametrize(("n", "count"), [(16384, None), (24576, 2), (65536, 8), (131072, 16)])
def test_the_scheduler_shards_a_row_that_is_too_long_for_a_block(n, count):
    (step,) = record_call(normalise, (spec(999, n), spec(n)), {}, find("sm_90a"), False).steps
    assert step.kernel.schedule.cluster.get("n") == count
    assert not count or held_bytes(step.kernel.scheduled_program) < 2 * n // count + 64


def widths(kernel, name):
    lowered = driver.lower(kernel.scheduled_program, kernel.target)
    return {op.attrs["width"] for op in named(lowered, "load_global", "store_global") if op.attrs["tensor"] == name}


def test_odd_rows_are_stored_in_vectors_between_their_ends():
    specs, fields = (spec(9, 5001), spec(5001)), {"tile": {"m": 1}, "warps": 2, "stages": 1}
    assert widths(specialised(normalise, specs, cluster={"n": 2}, **fields), "y") == {1, 8}


def test_a_sum_in_one_block_has_the_same_bits_wherever_its_row_starts():
    x, gain = rows(1, 2051, np.float32)
    with pt.simulate("sm_90a"):
        y, *_ = normalise.using(pt.Schedule(tile={"m": 1}, warps=2, stages=1))(x.repeat(4, 0), gain)
    assert (y == y[0]).all()


def test_a_peeled_row_may_lie_otherwise_than_its_result():
    x, gain = rows(9, 2070)
    x, gain = x[:, :2051], gain[:2051]
    with pt.simulate(replace(find("sm_90a"), multiprocessors=2)):
        found = sharded(normalise, 1, warps=2)(x, gain)
    assert_normalised(found, x, gain)


@pytest.mark.parametrize(("columns", "width"), [(196, 4), (200, 8), (198, 1)])
def test_rows_that_are_aligned_to_less_move_in_shorter_vectors(columns, width):
    x, tile = np.arange(6 * columns).astype(np.int8).reshape(6, -1) // 2, {"c": 8, "p": 256}
    kernel = specialised(add_bias, (spec(6, columns, dtype=pt.int8), spec(6, dtype=pt.int8)), tile=tile, warps=2)
    assert widths(kernel, "x") == widths(kernel, "y") == {width}
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(add_bias.using(kernel.schedule)(x, x[:, 3]), x + x[:, 3:4])


@pytest.mark.gpu
@pytest.mark.parametrize("n", [32768, 50257, 131072, 151936])
def test_long_rows_on_a_gpu(n):
    x, gain = rows(150, n)
    if pytest.importorskip("torch").cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("the GPU has no clusters")
    first, second = ([each.cpu().numpy() for each in normalise(on_gpu(x), on_gpu(gain))] for _ in range(2))
    np.testing.assert_equal(first, second)
    assert_normalised([each[-9:] for each in first], x[-9:], gain)
