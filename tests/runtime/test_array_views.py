"""Array's view arithmetic and the overlap checks, against NumPy."""

import itertools
import random

import numpy as np
import pytest

import pantile as pt
from pantile.ir.program import Stride
from pantile.runtime import host
from pantile.runtime.array import Array, window
from pantile.runtime.overlap import overlaps_itself, reach
from pantile.runtime.variants import classify


def seen(array, base):
    return window(base.ctypes.data, array, base)


def random_view(rng):
    shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 4))]
    base = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    index = tuple(rng.choice([slice(None), slice(None), slice(None, None, 2), slice(None, None, -1)]) for _ in shape)
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    return base, host.empty(shape, pt.int32)[index].permute(order), base[index].transpose(order)


def test_a_view_exists_exactly_when_numpy_has_one():
    rng = random.Random(0)
    for _ in range(300):
        base, array, expected = random_view(rng)
        np.testing.assert_array_equal(seen(array, base), expected)
        low, high = reach(array)
        assert (low, high) == (4 * expected.min(), 4 * expected.max() + 4)
        for rows in (d for d in range(1, array.size + 1) if array.size % d == 0):
            view, reshaped = array.view(rows, 1, -1), expected.reshape(rows, 1, -1)
            assert (view is not None) == np.shares_memory(reshaped, base)
            if view is not None:
                np.testing.assert_array_equal(seen(view, base), reshaped)


def test_indexing_and_broadcasting():
    base = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    array = host.empty(base.shape, pt.int32)
    for index in [(1,), (..., -1), (None, ..., slice(1, 3), None), (0, slice(2, 2)), (-1, 2, 3)]:
        np.testing.assert_array_equal(seen(array[index], base), base[index], strict=True)
    np.testing.assert_array_equal(
        seen(array[:, :1].expand(5, 2, 3, 4), base), np.broadcast_to(base[:, :1], (5, 2, 3, 4))
    )
    np.testing.assert_array_equal(seen(array.movedim(0, -1), base), np.moveaxis(base, 0, -1))
    assert array[0, 0].flatten(0, -2).shape == (1, 4)
    assert host.empty((3, 0, 2), pt.int32).flatten(0, 1).shape == (0, 2)
    assert array[1].aligned and not array[..., 1:].aligned
    with pytest.raises(ValueError, match="does not broadcast"):
        array.expand(2, 6, 4)


def test_collapse_merges_only_what_every_array_allows():
    dense = host.empty((2, 3, 4), pt.float32)
    bias = host.empty((4,), pt.float32).expand(2, 3, 4)
    assert [x.shape for x in host.collapse(dense)] == [(24,)]
    assert [(x.shape, x.strides) for x in host.collapse(dense, bias)] == [((6, 4), (4, 1)), ((6, 4), (0, 1))]


def test_self_overlap_is_exact():
    memory = host.empty((100,), pt.int32).memory
    for strides in itertools.product(range(-2, 8), repeat=2):
        offsets = {i * strides[0] + j * strides[1] for i in range(3) for j in range(4)}
        assert overlaps_itself(Array(memory, 50, (3, 4), strides)) == (len(offsets) < 12)


@pytest.mark.parametrize(
    ("shape", "strides", "classes"),
    [
        ((4, 8), (8, 1), "ALIGNED UNIT"),
        ((4, 7), (7, 1), "ANY UNIT"),
        ((1, 7), (7, 1), "ALIGNED UNIT"),
        ((4, 1), (1, 1), "UNIT ALIGNED"),
        ((4, 1), (8, 5), "ALIGNED UNIT"),
        ((1, 1), (0, 0), "ALIGNED UNIT"),
        ((4, 8), (0, -1), "ZERO ANY"),
        ((4, 8), (1 << 39, 1), "ANY UNIT"),
    ],
)
def test_stride_classes(shape, strides, classes):
    array = Array(host.empty((1,), pt.float16).memory, 0, shape, strides)
    assert classify(array) == tuple(Stride[name] for name in classes.split())
