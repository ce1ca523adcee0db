import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pantile as pt

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 7)).astype(np.float32)
NAN, INF = float("nan"), float("inf")


def whole(function, x, like):
    """Applies a function to all of x as one partly live tile, and gives an array shaped as `like`."""
    dims = [" ".join(f"{name}{i}" for i in range(np.ndim(array))) or "()" for name, array in (("a", x), ("b", like))]

    @pt.kernel(" -> ".join(dims))
    def apply(x, y):
        y[...] = function(x[...])

    return apply(x, out=np.full_like(like, 77))


@pytest.mark.parametrize(
    ("ours", "numpy"),
    [
        *[(getattr(pt, name), getattr(np, name)) for name in ("exp", "exp2", "sin", "cos", "tanh", "abs", "floor")],
        (pt.ceil, np.ceil),
        (lambda x: (pt.expm1(x * 1e-9) + pt.log1p(x * 1e-9)) * 1e9, lambda x: 2 * x),
        (lambda x: pt.log(x * x) + pt.log2(x * x), lambda x: np.log(x * x) + np.log2(x * x)),
        (lambda x: pt.sqrt(x * x) + pt.rsqrt(x * x) * pt.reciprocal(x), lambda x: abs(x) + 1 / abs(x) / x),
        (lambda x: x**3 + 2**x + pt.pow(abs(x), 0.3) + x**0, lambda x: x**3 + 2**x + abs(x) ** 0.3 + 1),
        (pt.erf, np.vectorize(math.erf)),
        (lambda x: pt.sigmoid(x * 200), lambda x: 0.5 + np.tanh(x * 100) / 2),
        (lambda x: pt.round_even(pt.floor(x * 4) / 2), lambda x: np.rint(np.floor(x * 4) / 2)),
        (lambda x: pt.clamp(x, -0.5, 0.25) + pt.clamp(x, high=0), lambda x: x.clip(-0.5, 0.25) + x.clip(None, 0)),
        (lambda x: pt.where((0 < x < 1) | (x < -1), x, 2), lambda x: np.where((x > 0) & (x < 1) | (x < -1), x, 2)),
        (lambda x: pt.sum(x + 1), lambda x: (x + 1).sum()),
        (lambda x: pt.max(x - 9, 1) + pt.min(x + 9, -1), lambda x: (x - 9).max(1) + (x + 9).min(1)),
        (lambda x: x - pt.sum(pt.exp(x), 0, keepdims=True), lambda x: x - np.exp(x).sum(0)),
        (lambda x: pt.argmax(x - 9, 1) * 10 + pt.argmin(x + 9), lambda x: x.argmax(1) * 10.0 + x.argmin(1)),
        (lambda x: pt.any(x > 1, 0) + 2 * pt.all(x != 0, 0), lambda x: (x > 1).any(0) + 2.0),
        (lambda x: pt.cumsum(x + 1, 0), lambda x: (x + 1).cumsum(0)),
        (lambda x: pt.cumsum(x + 1, reverse=True), lambda x: (x + 1)[:, ::-1].cumsum(1)[:, ::-1]),
        (lambda x: (x + 1) @ (x + 1).T, lambda x: (x + 1) @ (x + 1).T),
        (lambda x: pt.sum(x[1:, 2:][None, ...] + 1), lambda x: (x[1:, 2:] + 1).sum()),
        (lambda x: x[:, 2] + x[:, -2] + x[:, pt.size("a0")], lambda x: x[:, 2] + 2 * x[:, 5]),
        (lambda x: pt.sum(pt.concatenate([x.pad(0, 1), x + 1], 1), 1), lambda x: 2 * x.sum(1) + 7),
        (lambda x: pt.sum(x.pad(0, 1).reshape(8, -1, 2), (1, 2)), lambda x: x.sum(1)),
        (lambda x: pt.sum(pt.full_like(x, 2) * pt.arange("a1")), lambda x: np.float64(210)),
    ],
)
def test_functions_see_only_live_elements(ours, numpy):
    expected = numpy(X.astype(np.float64))
    assert_allclose(whole(ours, X, np.float32(expected)[...]), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (pt.bfloat16, pt.bfloat16, pt.float32),
        (pt.float8_e4m3fn, 1, pt.float32),
        (pt.int64, 0.5, pt.float32),
        (pt.int8, pt.uint8, pt.int32),
        (pt.bool_, pt.bool_, pt.int32),
        (pt.uint32, 0x9E3779B9, pt.uint32),
        (pt.uint32, pt.uint16, pt.uint32),
        (pt.uint32, pt.int32, pt.int64),
        (pt.uint32, -1, pt.int64),
        (pt.int32, 2**31, pt.int64),
        (pt.uint64, pt.uint32, pt.uint64),
    ],
)
def test_promotion(a, b, expected):
    seen = []

    def record(x):
        seen.append((x.astype(a) + (x.astype(b) if isinstance(b, pt.DType) else b)).dtype)
        return x

    whole(record, X, X)
    assert seen == [expected]


def test_numeric_range():
    fp8 = np.zeros(3, ml_dtypes.float8_e4m3fn)
    assert whole(lambda x: x, np.float32([500, -INF, 0.3]), fp8).tolist() == [448, -448, 0.3125]
    assert whole(lambda x: x @ (x * -1).astype(pt.int8).T, np.int8([[58, 14, 6]]), np.int32([[0]])) == -3596
    assert whole(lambda x: pt.sum(x), np.arange(1, 49, dtype=np.int8), np.int32(0)[...]) == 1176
    assert whole(lambda x: x.bitcast(pt.uint32) >> 31, np.float32([-0.0, 0.0]), np.int32([0, 0])).tolist() == [1, 0]


def test_indices_made_from_data_are_in_range():
    x = np.float32([[NAN, NAN, NAN], [1, NAN, INF], [2, 2, 1], [-INF, -INF, -INF], [NAN, INF, INF]])
    assert whole(pt.argmax, x, np.zeros(5, np.int32)).tolist() == [0, 1, 0, 0, 0]
    assert whole(pt.argmin, x, np.zeros(5, np.int32)).tolist() == [0, 0, 2, 0, 1]
    assert whole(pt.argmax, x[:, :0], np.zeros(5, np.int32)).tolist() == [0] * 5
    assert whole(lambda x: pt.max(x, 1), x[:, :0], np.zeros(5, np.float32)).tolist() == [-INF] * 5


def test_outside_is_zero_and_never_wraps():
    @pt.kernel("n -> 5 n = 0")
    def windows(x, y):
        n = pt.tile("n", size=4, reverse=True)
        y[0, n], y[1, n], y[2, n] = x[n - 2], x[2 * n + 1], x[3 - n.index] + x[-1]
        y[3, n + 3] = x[n]
        y[4, 1::2] = x[1::2]

    assert windows(np.arange(1, 7, dtype=np.int32)).tolist() == [
        [0, 0, 1, 2, 3, 4],
        [2, 4, 6, 0, 0, 0],
        [4, 3, 2, 1, 0, 0],
        [0, 0, 0, 1, 2, 3],
        [0, 2, 0, 4, 0, 6],
    ]


def test_batches_broadcast_and_gathers_follow_numpy():
    @pt.kernel("... m n, ... m k -> ... m k")
    def take(x, ids, y):
        m = pt.tile("m", size=2)
        y[..., m, :] = x[..., m.index[:, None], ids[..., m, :]]

    ids = RNG.integers(0, 7, (2, 1, 5, 3))
    assert_array_equal(take(X, ids), np.take_along_axis(X[None, None], ids, -1))


@pytest.mark.parametrize("reverse", [False, True])
def test_within_skips_whole_tiles(reverse):
    @pt.kernel("n -> n = 0")
    def visit(x, order, start: int, stop: int):
        count = 0
        for n in pt.steps("n", size=4, within=(start, stop), reverse=reverse):
            count = count + 1
            order[n] = count

    for start, stop in [(0, 10), (5, 9), (4, 8), (5, 5), (7, 2), (-(2**31), 2**31 - 1), (9, 2**40), (10, 12)]:
        tiles = [i for i in range(3) if max(4 * i, start) < min(4 * i + 4, 10, stop)][:: -1 if reverse else 1]
        expected = [tiles.index(i // 4) + 1 if i // 4 in tiles else 0 for i in range(10)]
        assert visit(np.zeros(10, np.int32), start, stop).tolist() == expected


@pytest.mark.parametrize("signature", ["m, g -> m = 0", "m, g+1 -> m = 0"])
def test_ragged_covers_each_row_once(signature):
    @pt.kernel(signature)
    def label(x, offsets, y):
        group, m = pt.ragged(offsets, "m", size=3)
        pt.atomic_add(y, m, group + 1)

    for lengths in [[2, 0, 3], [], [0, 0], [9], *RNG.integers(0, 8, (12, 6)).tolist()]:
        offsets = np.cumsum([0, *lengths])[0 if "+" in signature else 1 :]
        expected = [group + 1 for group, length in enumerate(lengths) for _ in range(length)] + [0, 0]
        assert label(np.zeros(len(expected), np.int32), offsets).tolist() == expected


def test_split_covers_each_element_once():
    @pt.kernel("n -> p n = 0")
    def share(x, y):
        part, span = pt.split("n", over="p", size=4)
        for n in pt.steps(span, size=3):
            y[part, n] += 1

    for size, parts in [(0, 2), (1, 3), (17, 1), (17, 2), (17, 9)]:
        assert share(np.zeros(size, np.int32), out=np.ones((parts, size), np.int32)).sum(0).tolist() == [1] * size


def test_atomics_take_turns_and_skip_what_is_outside():
    @pt.kernel("n -> 3 = 0, n, 3 = 0, 1 = 0")
    def histogram(ids, counts, ranks, last, owner):
        n = pt.tile("n", size=4)
        ranks[n] = pt.atomic_add(counts, ids[n], 1)
        pt.atomic_max(last, ids[n], n.index)
        pt.atomic_compare_exchange(owner, 0, 0, n.stop, order="acq_rel")

    results = [each.tolist() for each in histogram(np.int32([2, 2, -1, 2, 0, 3, 2]))]
    assert results == [[1, 0, 4], [0, 1, 0, 2, 0, 0, 3], [4, 0, 6], [4]]


def test_a_loaded_tile_does_not_follow_later_stores():
    @pt.kernel("n!, n! ->")
    def swap(a, b):
        n = pt.tile("n")
        a[n], b[n] = b[n], a[n]

    a, b = np.int32([1, 2]), np.int32([3, 4])
    swap(a, b)
    assert (a.tolist(), b.tolist()) == ([3, 4], [1, 2])


def test_random_bits_are_philox():
    """The first words of two published known answers for Philox4x32-10."""
    zeros, word = np.zeros(1, np.uint32), np.zeros(1, np.uint32)
    assert whole(lambda x: pt.random_bits(0, x), zeros, word) == 0x6627E8D5
    assert whole(lambda x: pt.random_bits(-1, x, x, x, x), ~zeros, word) == 0x408F276D


def test_four_random_words_are_one_evaluation():
    zeros = np.zeros(1, np.uint32)
    words = whole(lambda x: pt.concatenate(pt.random_bits4(0, x)), zeros, np.zeros(4, np.uint32))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    draws = whole(lambda x: pt.concatenate(pt.uniform4(0, x)), zeros, np.zeros(4, np.float32))
    assert_allclose(draws, words / 2**32, atol=2**-23)


def test_uniform_depends_only_on_seed_and_coordinates():
    @pt.kernel("-> m n")
    def draw(y, seed: int, *, dtype=pt.int32, shift=0):
        m, n = pt.tile("m n")
        y[m, n] = pt.uniform(seed, m.index[:, None].astype(dtype) + shift, n)

    def run(seed, tile=64, **options):
        return draw.using(pt.Schedule(tile={"m": tile, "n": 100}))(
            seed, out=np.empty((100, 100), np.float32), **options
        )

    first = run(1)
    assert_array_equal(first, run(1, 37, dtype=pt.int64))
    assert all((first == other).mean() < 0.01 for other in (run(2), run(1 + 2**32), run(1, shift=2**32)))
    assert 0 < first.min() < first.max() < 1
    counts = np.bincount((first * 20).astype(int).ravel())
    assert ((counts - 500) ** 2 / 500).sum() < 43.8  # chi-squared, 19 degrees of freedom, p = 0.001


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * pt.sigmoid(x),
        lambda x: x * (1 + pt.erf(x * 0.7)) - pt.tanh(x**3),
        lambda x: pt.exp(-x) / (2 + pt.sin(x)) + pt.exp2(pt.cos(x)),
        lambda x: pt.log(1 + x * x) + pt.log2(2 + abs(x)) + pt.sqrt(3 + x * x) + pt.rsqrt(4 + x) + pt.reciprocal(5 - x),
        lambda x: pt.pow(4 + x, 0.3 * x),
        lambda x: pt.log1p(x * x) * pt.expm1(x),
        lambda x: pt.where(x > 0, x, 0.1 * x) + pt.clamp(x, -1, 1) + pt.floor(x),
        lambda x: pt.full_like(x, 3),
    ],
)
def test_derivatives_match_differences(function):
    x = np.float32([-2.3, -1.4, -0.6, 0.3, 0.8, 1.6])
    slope = whole(lambda x: pt.with_derivative(function, x)[1], x, x)
    above, below = (whole(function, x + np.float32(step), x) for step in (2**-8, -(2**-8)))
    assert_allclose(slope, (above - below) * 2**7, rtol=1e-3, atol=5e-4)


def test_derivatives_are_partial_and_finite_at_the_ends():
    x = np.float32([-200, 3, 200])
    assert_array_equal(whole(lambda x: pt.with_derivative(lambda a, b: a * b * x, x, x)[1], x, x), x * x)
    assert whole(lambda x: pt.with_derivative(lambda a: a * pt.sigmoid(a), x)[1], x, x)[::2].tolist() == [0, 1]
