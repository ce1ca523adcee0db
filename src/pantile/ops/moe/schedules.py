"""Schedules of `moe`."""

from __future__ import annotations

from dataclasses import replace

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


def transposed_experts(call: pt.Call) -> pt.Schedule:
    """A tile lies within one block of FP8 scales, and has the power of two of columns that 4-bit codes need."""
    return pt.Schedule(tile={"n": 128, "k": 32 if call.dtypes["a"] is pt.float32 else 64}, split={"k": 1}, group=1)


def scales_sums(group: int | None, dtype: pt.DType, height: int) -> bool:
    """Whether a group's scale multiplies its sums. Where those are many, it is cheaper to scale the 4-bit weights."""
    return (group or 128) >= 128 and height <= 64 and dtype is not pt.float32


def _packed(call: pt.Call, dtype: pt.DType, height: int, base: pt.Schedule, blocks: int = 3) -> pt.Schedule:
    """Hopper's tiles are `int4_linear`'s. With short ones several `blocks` share an SM, and unpack while one waits."""
    if dtype is pt.float32:
        return replace(base, tile={"k": 32, **base.tile}, emulate=False, group=1)
    if not call.target.has_async_mma:
        return replace(base, tile={"k": 128, "abreast": 1, **base.tile}, lockstep=False, group=1)
    n, k, blocks = (64, 256, blocks if height <= 16 else 2) if height <= 32 else (128, 128, 1)
    tile = {"n": n, "k": k, "abreast": k // 128, **base.tile}
    schedule = replace(base, tile=tile, warps=n // 16, stages=5, lockstep=True, group=1)
    return most_stages(call, schedule, least=3, blocks=blocks)


def packed_experts(call: pt.Call) -> pt.Schedule:
    """Programs may have only a few steps, so a persistent block's producer should run on into the next."""
    dtype = call.dtypes["a"]
    persistent = call.target.has_async_mma and dtype is not pt.float32
    return _packed(call, dtype, call.constants["height"], pt.Schedule(persistent=persistent, split={"k": 1}))


def _one_token(call: pt.Call, dtype: pt.DType) -> dict[str, int]:
    """The fewest rows that an MMA takes."""
    return {"rows": 1 if dtype is pt.float32 else 8 if call.target.has_async_mma else 16}


def packed_vectors(call: pt.Call) -> pt.Schedule:
    dtype = call.dtypes["x"]
    return _packed(call, dtype, 1, pt.Schedule(tile=_one_token(call, dtype)), 2 if "w_up_words" in call.dtypes else 3)


def packed_sums(call: pt.Call) -> pt.Schedule:
    """One token's columns are too few programs, so the blocks of a cluster share its choices."""
    dtype = call.dtypes["hidden"]
    split = {"j": max(min(call.sizes["j"], 8), 1)} if call.target.has_async_mma else {}
    return _packed(call, dtype, 1, pt.Schedule(tile=_one_token(call, dtype), split=split))
