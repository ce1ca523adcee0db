"""What constrains the schedules of the kernels on packed weights."""

from __future__ import annotations

import pantile as pt

UNPACK = pt.Schedule(tile={"n": 32, "k": 256}, warps=4, stages=1)


def gemm(call: pt.Call) -> pt.Schedule:
    """A step's length decides how many groups it holds, and so the kernel's form."""
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"k": 32, "abreast": 1}, emulate=False)
    few = call.target.has_async_mma and call.sizes["m"] <= 32
    return pt.Schedule(tile={"k": 256 if few else 128, "abreast": 1 + few}, lockstep=call.target.has_async_mma, group=1)
