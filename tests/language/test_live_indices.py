"""Indices and slices of a tile count its live elements."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pantile as pt


def test_an_index_that_the_sizes_do_not_decide_is_checked_as_the_kernel_runs():
    @pt.kernel("n -> () = 0")
    def fourth(x, y, length, guarded):
        for n in pt.steps(pt.span("n").narrow(stop=length), size=4):
            if n.extent == 4 or not guarded:
                y[()] += x[n][3]

    x = np.arange(9, dtype=np.float32)
    assert (fourth(x, 8, False), fourth(x, 6, True)) == (10, 3)
    with pytest.raises(pt.CheckError, match="index 3 is past a tile's live elements"):
        fourth(x, 6, False)


@pt.kernel("n -> ()")
def total(x, y, *, place, size=64):
    carry = 0.0
    for n in pt.steps("n", size=size):
        carry += pt.cumsum(x[n])[place]
    y[()] = carry


@pytest.mark.parametrize("machine", [contextlib.nullcontext, pt.simulate])
def test_an_index_counts_live_elements(machine):
    with machine():
        assert [total(np.ones(100, np.float32), place=-1, size=size) for size in (64, None)] == [100, 100]
        assert total(np.ones(128, np.float32), place=63) == 128
        with pytest.raises(pt.CompileError, match=r"the last tile of n has 36 live elements in this call: \[-1\]"):
            total(np.ones(100, np.float32), place=63)
        with pytest.raises(pt.CompileError, match=r"tile size of n|the schedule sizes the tiles of n"):
            total(np.ones(128, np.float32), place=63, size=None)


@pytest.mark.parametrize("machine", [contextlib.nullcontext, pt.simulate])
@pytest.mark.parametrize("key", [slice(None, -1), slice(1, -2), slice(-3, None), slice(-4, -2), slice(-1, None)])
def test_a_slice_counts_back_from_the_live_end(machine, key):
    @pt.kernel("n -> 8 = 0")
    def cut(x, y, *, start, stop):
        part = x[pt.span("n", size=8)][start:stop]
        y[: part.shape[0]] = part

    for length in (1, 2, 5, 8):
        x = np.arange(1, length + 1, dtype=np.int32)
        with machine():
            assert_array_equal(cut(x, start=key.start, stop=key.stop), np.pad(x[key], (0, 8 - len(x[key]))))
