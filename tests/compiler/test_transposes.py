"""A transpose goes through shared memory, with whole vectors on both sides and no bank conflicts."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from tests.compiler.kernels import add_transposed, named

import pantile as pt
from pantile.backends.simulation import Simulation, entered
from pantile.runtime.inspection import record_call
from pantile.targets import find


@pt.kernel("m n -> n m")
def transpose(x, y):
    m, n = pt.tile("m n")
    y[n, m] = x[m, n].T


@pt.kernel("m n -> m n")
def copy(x, y):
    m, n = pt.tile("m n")
    y[m, n] = x[m, n]


@pytest.mark.parametrize("side", [32, 64])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("kind", ["transpose", "sum", "view"])
def test_whole_vectors_and_no_bank_conflicts(kind, dtype, side):
    x = np.random.default_rng(0).integers(-99, 99, (80, 80)).astype(dtype)
    kernel, arguments, expected = {
        "transpose": (transpose, [x], x.T),
        "sum": (add_transposed, [x, x], x + x.T),
        "view": (copy, [x.T], x.T),
    }[kind]
    kernel = kernel.using(pt.Schedule(tile={"m": side, "n": side}, warps=4, stages=1, loader=False, persistent=False))
    conflicts, target = defaultdict(Counter), find("sm_90a")
    with entered(Simulation(target, 0, conflicts)):
        np.testing.assert_array_equal(kernel(*arguments), expected)
    assert not any(conflicts.values())
    (step,) = record_call(kernel, arguments, {}, target, False).steps
    accesses = named(step.kernel.lowered_program, "load_global", "store_global")
    assert {op.attrs["width"] * x.itemsize for op in accesses} == {16}
