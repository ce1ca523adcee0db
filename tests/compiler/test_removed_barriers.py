"""The simulator fails a program of the compiler's own from which any one barrier, wait or fence is taken out."""

import ml_dtypes
import numpy as np
import pytest

import pantile as pt
from pantile import ops, simulator
from pantile.ops.gemm.kernels import product

ORDERING = {"barrier", "warp_barrier", "cluster_barrier", "mbarrier_wait", "tma_wait", "wgmma_wait", "proxy_fence"}

# More steps than stages and more tiles than blocks, so that every buffer is used again.
HOPPER = pt.Schedule(tile={"m": 128, "n": 256, "k": 64}, warps=8, stages=2, cluster={"m": 2}, persistent=True)


def values(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(ml_dtypes.bfloat16)


CALLS = {
    "norm": (lambda: ops.layer_norm(values(2, 4096)), {"barrier"}),
    "product": (
        lambda: product.using(HOPPER)(values(512, 192), values(192, 256), None),
        ORDERING - {"warp_barrier"},
    ),
}


def only_launch(call):
    """The lowered program, the target and the arguments of a call, which passes as it is."""
    launches, run = [], simulator.run
    with pytest.MonkeyPatch.context() as patch, pt.simulate("sm_90a"):
        patch.setattr(simulator, "run", lambda *launch, **options: (launches.append(launch), run(*launch, **options)))
        call()
    (launch,) = launches
    return launch


@pytest.mark.parametrize("name", CALLS)
def test_every_barrier_and_wait_is_missed(name):
    call, expected = CALLS[name]
    program, target, arguments = only_launch(call)
    caught, unnoticed = set(), []
    for block in [program.body, *(block for op in program.body.walk() for block in op.blocks)]:
        whole = block.ops
        for op in [op for op in whole if op.name in ORDERING and not op.results]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(block, "ops", [other for other in whole if other is not op])
                try:
                    simulator.run(program, target, arguments)
                    unnoticed.append(f"{op.name} at {op.location}")
                except simulator.SimulationError:
                    caught.add(op.name)
    assert unnoticed == []
    assert caught >= expected
    simulator.run(program, target, arguments)


@pt.kernel("n! -> ")
def double_in_place(x, *, shift):
    n = pt.span("n", size=512)
    x[n + shift] = x[n] * 2


@pytest.mark.parametrize(("shift", "has_barriers"), [(0, False), (512, False), (8, True)])
def test_a_thread_that_alone_updates_its_elements_needs_no_barrier(shift, has_barriers):
    x, expected = values(1500), values(1500)
    double_in_place(expected, shift=shift)
    program, *_ = only_launch(lambda: double_in_place.using(pt.Schedule(warps=2, stages=1))(x, shift=shift))
    assert any(op.name == "barrier" for op in program.body.walk()) == has_barriers
    np.testing.assert_array_equal(x, expected)


@pt.kernel("2 n!")
def fill_rows(x, *, second):
    x[0, :] = pt.span("n").index
    x[second, pt.span("n") + 1] = 7


@pytest.mark.parametrize(("second", "has_barriers"), [(1, False), (0, True)])
def test_stores_to_different_rows_need_no_barrier(second, has_barriers):
    x, expected = np.zeros((2, 2, 64), np.float32)
    fill_rows(expected, second=second)
    program, *_ = only_launch(lambda: fill_rows.using(pt.Schedule(warps=2, stages=1))(x, second=second))
    assert any(op.name == "barrier" for op in program.body.walk()) == has_barriers
    np.testing.assert_array_equal(x, expected)
