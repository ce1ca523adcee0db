"""What ptxas demands of the registers of a wgmma."""

import numpy as np
import pytest
from tests.compiler.kernels import gemm, spec

import pantile as pt


@pt.kernel("m d, f d, d f -> m d")
def mlp(x, up, down, y):
    m = pt.tile("m")
    rows, acc = x[m, :], pt.zeros((m, "d"), pt.float32)
    for f in pt.steps("f"):
        acc += pt.maximum(rows @ up[f, :].T, 0).astype(x.dtype) @ down[:, f].T
    y[m, :] = acc


def test_an_overlapped_dot_ends_before_its_operand_is_replaced_though_nothing_rescales_its_result():
    kernel = mlp.using(pt.Schedule(tile={"m": 64, "f": 64}, warps=4, stages=3, loader=True, overlap=True))
    assert kernel.compile(spec(512, 64), spec(512, 64), spec(64, 512), target="sm_90a").resources.notices == ()
    rng = np.random.default_rng(0)
    x, up, down = (rng.integers(-1, 2, shape).astype(np.float16) for shape in ((9, 64), (200, 64), (64, 200)))
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(kernel(x, up, down), np.maximum(x @ up.T, 0) @ down.T)


@pytest.mark.parametrize(("warps", "width"), [(8, 256), (12, 128)])
def test_a_wgmma_is_no_wider_than_the_registers_at_the_launch_allow(warps, width):
    schedule = pt.Schedule(tile={"m": 16 * warps, "n": 256, "k": 64}, warps=warps, stages=2, loader=True)
    compiled = gemm.using(schedule).compile(spec(1024, 1024), spec(1024, 1024), target="sm_90a")
    assert f"wgmma.m64n{width}k16" in compiled.scheduled and compiled.resources.registers
