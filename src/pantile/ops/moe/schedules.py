"""Schedules of `moe`."""

from __future__ import annotations

import pantile as pt
from pantile.ops._fitting import most_stages

CHUNKS = pt.Schedule(warps=8, stages=2)


def place_pairs(call: pt.Call) -> pt.Schedule:
    threads, each = (256, 4) if call.sizes["p"] <= 2048 else (512, 8) if call.sizes["p"] <= 4096 else (1024, 8)
    return pt.Schedule(tile={"p": threads * each}, warps=threads // call.target.warp_size, stages=1)


def scaled_experts(call: pt.Call) -> pt.Schedule:
    """Results take registers twice, and a chip with no FP8 instructions needs room for the widened tiles."""
    target, height, dtype = call.target, call.constants["height"], call.dtypes["a"]
    native = any(instruction.dtypes == (dtype, dtype) for instruction in target.mma)
    wgmma = target.has_async_mma
    tile = {"n": 128 if wgmma or (native and height <= 64) else 64}
    warps, stages = 8 if wgmma or height > 64 else 4, 8 if wgmma else 4 if target.has_cp_async else 1
    schedule = pt.Schedule(tile=tile, warps=warps, stages=stages, lockstep=wgmma, persistent=wgmma, group=1)
    return most_stages(call, schedule, staging=True)
