"""In lockstep, short vectors are copied by one producer warp into the slots of the step's TMA copies."""

import numpy as np
import pytest
from tests.compiler.kernels import integers, on_gpu, spec

import pantile as pt


@pt.kernel("m k, n k, m q: float32, j q: float32 -> m n: float32")
def scaled_steps(a, b, row_scales, block_scales, c):
    """One vector is a column of its tensor, and the other is gathered."""
    m, n = pt.tile("m n")
    acc = pt.zeros((m, n), pt.float32)
    for k in pt.steps("k", size=32):
        part, step = a[m, k] @ b[n, k].T, k.start // 32
        acc += part * row_scales[m, step][:, None] * block_scales[n.index // 24, step]
    c[m, n] = acc


def scheduled(**fields):
    common = {"tile": {"m": 64, "n": 32}, "warps": 4, "stages": 2, "loader": True, "lockstep": True}
    return scaled_steps.using(pt.Schedule(**common | fields))


SCHEDULES = [{}, {"tile": {"m": 128, "n": 32}, "warps": 8, "stages": 3}, {"cluster": {"n": 2}}, {"split": {"k": 2}}]


def inputs(by_columns):
    a, b = integers(136, 160), integers(72, 160, seed=1)
    rows, blocks = (integers(*shape, seed=2).astype(np.float32) for shape in ((136, 5), (3, 5)))
    wide = a * rows.repeat(32, 1), b * blocks.repeat(24, 0).repeat(32, 1)
    return (a, b, np.asfortranarray(rows) if by_columns else rows, blocks), wide[0] @ wide[1].T


@pytest.mark.parametrize("fields", SCHEDULES, ids=str)
@pytest.mark.parametrize("by_columns", [False, True])
def test_results_are_exact(fields, by_columns):
    args, expected = inputs(by_columns)
    with pt.simulate("sm_90a"):
        np.testing.assert_array_equal(scheduled(**fields)(*args), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("fields", SCHEDULES, ids=str)
def test_on_a_gpu(fields):
    args, expected = inputs(False)
    np.testing.assert_array_equal(scheduled(**fields)(*map(on_gpu, args)).cpu(), expected)


def test_two_warpgroups_wait_for_a_slot_a_step_early():
    compiled = scheduled(**SCHEDULES[1]).compile(*inputs(False)[0], target="sm_90a")
    assert compiled.scheduled.count("wait_ahead(") == 2


def test_a_step_has_one_wait_and_no_fence_and_its_consumers_load_nothing():
    scales = (pt.TensorSpec(shape, pt.float32) for shape in ((512, 16), (22, 16)))
    compiled = scheduled().compile(spec(512, 512), spec(512, 512), *scales, target="sm_90a")
    consumers = compiled.scheduled.partition("consumer(")[2].partition("producer(")[0]
    assert consumers.count(" wait(") == 1 and " load(" not in consumers
    assert compiled.lowered.count("copy_arrive(") == 1
    assert compiled.lowered.count("proxy_fence(") == compiled.lowered.count("tma_commit(")
