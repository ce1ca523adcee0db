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
