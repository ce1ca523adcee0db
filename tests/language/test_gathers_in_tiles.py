"""`pt.take_along_axis`, slices with a step and `pt.histogram` see the live elements, as NumPy would."""

import numpy as np
import pytest
from tests.language.places import EVERYWHERE, run
from tests.language.refusals import assert_refused, cases

import pantile as pt

RNG = np.random.default_rng(0)
ROWS = pt.Schedule(tile={"m": 2})


@pt.kernel("m n, m k: int64 -> m k, m k")
def take(x, index, own, first):
    m = pt.tile("m")
    own[m, :] = pt.take_along_axis(x[m, :] + 1, index[m, :], 1)
    first[m, :] = pt.take_along_axis(x[0, :][None], index[m, :], -1)


@pytest.mark.parametrize("place", EVERYWHERE)
def test_an_index_outside_the_live_elements_gives_zero(place):
    x, index = RNG.integers(1, 99, (3, 37)).astype(np.float16), RNG.integers(-3, 45, (3, 70))
    index[0, 0] = 2**32 + 1
    inside, safe = (index >= 0) & (index < 37), index.clip(0, 36)
    own, first = run(place, take.using(ROWS), x, index)
    np.testing.assert_array_equal(own, np.take_along_axis(x + 1, safe, 1) * inside)
    np.testing.assert_array_equal(first, x[0][safe] * inside)


@pt.kernel("m n, k: int32 -> k n")
def take_rows(x, index, y):
    n = pt.tile("n")
    y[:, n] = pt.take_along_axis(x[:, n], index[:][:, None], 0)


@pytest.mark.parametrize("place", EVERYWHERE)
def test_an_index_broadcasts(place):
    x, index = RNG.standard_normal((11, 20), np.float32), RNG.integers(0, 11, 6, np.int32)
    np.testing.assert_array_equal(run(place, take_rows.using(pt.Schedule(tile={"n": 16})), x, index), x[index])


@pt.kernel("m n -> m k", outputs=lambda x, key: (x.shape[0], len(range(x.shape[1])[slice(*key)])))
def sliced(x, y, *, key):
    m = pt.tile("m")
    y[m, :] = (x[m, :] + 1)[:, slice(*key)]


KEYS = [(None, None, -1), (None, None, 2), (1, None, 2), (3, -2, 4), (2, None, 5), (-5, None, 2), (-2, 3, -3)]
KEYS += [(99, None, -2), (None, -4, -1), (-20, None, None), (-20, 30, None), (None, None, 10**12)]


@pytest.mark.parametrize("key", KEYS, ids=str)
@pytest.mark.parametrize(("place", "lengths"), [("cpu", (1, 5, 17, 32, 37)), ("sm_90a", (37,))])
def test_slices_count_live_elements(place, lengths, key):
    for length in (length for length in lengths if length > 16 or len(range(length)[slice(*key)])):
        x = RNG.integers(0, 99, (3, length), np.int32)
        np.testing.assert_array_equal(run(place, sliced.using(ROWS), x, key=key), x[:, slice(*key)] + 1)


def test_every_other_element_stays_in_registers():
    compiled = sliced.using(ROWS).compile(pt.TensorSpec((8, 1024), pt.float32), key=(1, None, 2), target="sm_90a")
    assert "store_shared" not in compiled.lowered


@pt.kernel("m n -> bins: int32 = 0", outputs=lambda x, bins: (bins,))
def count(x, counts, *, bins):
    m, n = pt.tile("m n")
    pt.atomic_add(counts, slice(None), pt.histogram(x[m, n], bins))


@pytest.mark.parametrize("place", EVERYWHERE)
@pytest.mark.parametrize(("dtype", "bins", "tile"), [(np.int32, 10, 4), (np.int64, 64, 64), (np.uint8, 256, 64)])
def test_histogram(place, dtype, bins, tile):
    x = RNG.integers(-3, bins + 3, (3, 70)).astype(dtype)
    found = run(place, count.using(pt.Schedule(tile={"m": 2, "n": tile})), x, bins=bins)
    np.testing.assert_array_equal(found, (x.reshape(-1, 1) == np.arange(bins)).sum(0))


@pt.kernel("m n -> m 6: int32")
def count_rows(x, counts):
    m = pt.tile("m")
    counts[m, :] = pt.histogram(x[m, :], 6, axis=1)


@pytest.mark.parametrize("place", EVERYWHERE)
def test_a_histogram_of_each_row(place):
    x = RNG.integers(-1, 8, (3, 70), np.int32)
    np.testing.assert_array_equal(run(place, count_rows.using(ROWS), x), (x[..., None] == np.arange(6)).sum(1))


REFUSED = []
refused = cases(REFUSED)


@refused("depends on the tile size of n")
def flip_of_a_free_tile(x, y):
    """n -> n"""
    n = pt.tile("n")
    y[n] = x[n][::-1]  # here


@refused("must be integers")
def float_indices(x, y):
    """n -> n"""
    y[:] = pt.take_along_axis(x[:], x[:], 0)  # here


@refused("an axis of m meets one of k")
def other_axes_differ(x, index, y):
    """m n, k n: int32 -> m n"""
    y[:, :] = pt.take_along_axis(x[:, :], index[:, :], 1)  # here


@refused("step cannot be 0")
def zero_step(x, y):
    """n -> n"""
    y[:] = x[:][::0]  # here


@refused("must be a compile-time integer")
def run_time_bins(x, y):
    """n: int32 -> n"""
    y[:] = pt.histogram(x[:], pt.size("n"))  # here


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusals(function, message):
    assert_refused(function, message)


def test_a_slice_that_does_not_fill_a_whole_dimension_is_an_error():
    @pt.kernel("n -> n")
    def short(x, y):
        y[:] = pt.arange(5)

    with pytest.raises(pt.CheckError, match="writes to all of n a tile that has another number"):
        short(np.zeros(7, np.int32))
