"""What constrains the schedules of the kernels on packed weights."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt

UNPACK = pt.Schedule(tile={"n": 32, "k": 256}, warps=4, stages=1)


def gemm(call: pt.Call) -> pt.Schedule:
    """A step's length decides how many groups it holds, and so the kernel's form."""
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"k": 32, "abreast": 1}, emulate=False)
    if not call.target.has_async_mma or call.sizes["m"] > 32:
        return pt.Schedule(tile={"k": 128, "abreast": 1}, lockstep=call.target.has_async_mma, group=1)
    if call.sizes["m"] > 16:
        return pt.Schedule(tile={"k": 256, "abreast": 2}, lockstep=True, group=1)
    # Unpacking needs many warps on a multiprocessor: of one wide tile, or of two narrow ones with long steps.
    chips, n, tile = (
        call.target.multiprocessors,
        call.sizes["n"],
        {"m": 8 if call.sizes["m"] <= 8 else 16, "abreast": 2},
    )
    common = pt.Schedule(stages=3, lockstep=True, persistent=False, group=1)
    if n >= 192 * chips:
        return replace(common, tile={**tile, "k": 256, "n": 256}, warps=16)
    if (call.constants["group"] or 128) < 128:
        return replace(common, tile={**tile, "k": 256})
    if 32 * chips < n <= 64 * chips and call.sizes["k"] >= 8192:
        common = replace(common, stages=2, split={"k": 2}, cluster={"k": 1})
    return replace(common, tile={**tile, "k": 512, "n": 64}, warps=4)
