"""8-bit floats reach matrix units on chips that have none for their kind."""

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile.targets import TARGETS

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E4M3_UZ, E5M2_UZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz


@pt.kernel("m k, n k -> m n: float32")
def gemm(a, b, c):
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k"):
        acc = pt.dot(a[m, k], b[n, k].T, acc)
    c[m, n] = acc


@pytest.mark.parametrize(
    ("target", "left", "right", "depth"),
    [
        ("sm_80", E4M3, E5M2, 32),
        ("sm_89", E4M3, E4M3, 16),
        ("sm_90a", E4M3_UZ, E4M3_UZ, 32),
        ("gfx90a", E5M2_UZ, E4M3_UZ, 32),
        ("gfx942", E4M3, E4M3_UZ, 32),
        ("gfx1100", E5M2, E5M2, 32),
    ],
)
def test_every_finite_code_is_multiplied_exactly(target, left, right, depth):
    codes = np.arange(256, dtype=np.uint8).view(left)
    a = np.resize(codes[np.isfinite(codes.astype(np.float32))], (8, 48))
    b = (2 * np.eye(48)).astype(right)
    kernel = gemm.using(pt.Schedule(tile={"m": 64, "n": 64, "k": depth}, warps=4, stages=2))
    with pt.simulate(target):
        np.testing.assert_array_equal(kernel(a, b), 2 * a.astype(np.float32))
    assert not any("no matrix instruction" in note for note in kernel.compile(a, b, target=target).notes)


@pytest.mark.parametrize("target", ["sm_86", "gfx90a"])
def test_the_default_schedule_leaves_room_for_widened_operands(target):
    spec = pt.TensorSpec((4096, 4096), pt.float8_e4m3fn)
    assert gemm.compile(spec, spec, target=target).resources.shared_bytes <= TARGETS[target].shared_bytes
