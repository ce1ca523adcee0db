"""Tensors of unlike widths and very short rows are moved in whole sectors, and misaligned ones without waiting."""

import re

import numpy as np
import pytest
from tests.compiler.kernels import named

import pantile as pt
from pantile.runtime.inspection import observe


def simulated(kernel, *arguments):
    with pt.simulate("sm_90a"), observe() as launches:
        return kernel(*arguments), launches[0]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_warps_store_of_widened_bytes_is_one_run(dtype):
    @pt.kernel(f"m n -> m n: {dtype}", schedule=pt.Schedule(tile={"m": 4, "n": 512}, warps=4, stages=1))
    def widen(x, y):
        m, n = pt.tile("m n")
        y[m, n] = x[m, n] * 0.5

    x = np.random.default_rng(0).integers(0, 256, (6, 528), np.uint8)
    y, compiled = simulated(widen, x)
    np.testing.assert_array_equal(y, x / 2)
    (store,) = named(compiled.scheduled_program, "store")
    assert store.operands[2].type.layout.run(1) * y.itemsize == 16
    assert not named(compiled.scheduled_program, "convert_layout")


@pt.kernel("p c -> c p")
def to_planes(x, y):
    p = pt.tile("p")
    y[:, p] = x[p, :].T


@pt.kernel("p c -> p c")
def doubled(x, y):
    p = pt.tile("p")
    y[p, :] = 2 * x[p, :]


def test_a_thread_takes_all_of_three_colours_unless_they_are_stored_side_by_side():
    x = np.random.default_rng(0).standard_normal((300, 3), np.float32)
    y, compiled = simulated(to_planes, x)
    np.testing.assert_array_equal(y, x.T)
    assert compiled.schedule.tile["c"] == 3
    y, compiled = simulated(doubled, x)
    np.testing.assert_array_equal(y, 2 * x)
    assert "c" not in compiled.schedule.tile
    x = np.ones((300, 4), np.float32)
    np.testing.assert_array_equal(simulated(to_planes, x)[0], x.T)


@pytest.mark.parametrize(("rows", "fenced"), [(2, False), (8, True)])
def test_a_long_run_of_loads_starts_before_any_is_used(rows, fenced):
    @pt.kernel("m n -> m n", schedule=pt.Schedule(tile={"m": rows}, warps=4, stages=1))
    def softmax(x, y):
        m = pt.tile("m")
        p = pt.exp(x[m, :] - pt.max(x[m, :], 1, keepdims=True))
        y[m, :] = p / pt.sum(p, 1, keepdims=True)

    compiled = softmax.compile(pt.TensorSpec((999, 501), pt.float16), target="sm_90a")
    assert [bool(op.attrs.get("fenced")) for op in named(compiled.lowered_program, "load_global")] == [fenced]
    if fenced:
        assert re.findall(r"LDG|HADD2\.F32", compiled.assembly)[:32] == ["LDG"] * 32
