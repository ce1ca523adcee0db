"""Shifted and strided loads go by aligned vectors, and short rows by few lanes."""

import numpy as np
import pytest
from tests.compiler.kernels import named, on_gpu, spec, specialised

import pantile as pt


@pt.kernel("m n, m k! -> ")
def filtered(x, y, *, step, shifts):
    """The sum also sees the padding, which must be zero."""
    m, k = pt.tile("m k", size=(4, 64))
    taps = [x[m + row % 2, k * step + shift] for row, shift in enumerate(shifts)]
    total = sum((number + 1) * tap for number, tap in enumerate(taps))
    y[m, k] = total + pt.sum(taps[0], 1, keepdims=True)


@pt.kernel("m c -> m: int32")
def row_argmax(x, y):
    m = pt.tile("m")
    y[m] = pt.argmax(x[m, :], 1)


def operands(dtype, columns, outputs):
    return np.random.default_rng(0).integers(-9, 9, (6, columns)).astype(dtype), np.zeros((6, outputs), np.float32)


CASES = [
    (np.float16, 2, (-1, 0, 1), 160, 80),
    (np.float32, 1, (1, 0, -1, -6), 72, 70),
    (np.int8, 3, (-17, 5), 208, 69),
    (np.float16, 4, (3,), 100, 30),
    (np.float32, 1, (-1, 1), 37, 37),
    (np.float16, 1, (-3,), 0, 8),
]


@pytest.mark.parametrize(("dtype", "step", "shifts", "columns", "outputs"), CASES)
def test_taps_match_the_interpreter(dtype, step, shifts, columns, outputs):
    (x, expected), (_, found) = (operands(dtype, columns, outputs) for _ in range(2))
    filtered(x, expected, step=step, shifts=shifts)
    with pt.simulate("sm_90a"):
        filtered.using(pt.Schedule(warps=1, stages=1, loader=False))(x, found, step=step, shifts=shifts)
    np.testing.assert_array_equal(found, expected)


def test_taps_of_one_row_share_their_vector():
    constants = {"step": 2, "shifts": (-1, 0, 0, 0, 1)}  # the first, third and fifth have one row
    compiled = specialised(filtered, [spec(8, 256), spec(8, 128)], constants=constants, warps=2, loader=False)
    assert sorted(op.attrs["width"] for op in named(compiled.lowered_program, "load_global")) == [1, 8, 8]


def test_a_short_row_takes_few_shuffles():
    x, schedule = np.random.default_rng(1).normal(size=(70, 21)).astype(np.float32), {"tile": {"m": 64}, "warps": 4}
    assert len(named(specialised(row_argmax, [x], **schedule).lowered_program, "shuffle")) == 2 * 3
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(row_argmax.using(pt.Schedule(**schedule))(x), x.argmax(1))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "step", "shifts", "columns", "outputs"), CASES)
def test_on_a_gpu(dtype, step, shifts, columns, outputs):
    x, expected = operands(dtype, columns, outputs)
    found = on_gpu(expected)
    filtered(on_gpu(x), found, step=step, shifts=shifts)
    filtered(x, expected, step=step, shifts=shifts)
    np.testing.assert_array_equal(found.cpu().numpy(), expected)
