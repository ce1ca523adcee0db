"""Schedules of the grouped GEMMs. The host never sees the groups, so it goes by their mean size."""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops._fitting import most_stages
from pantile.ops._rows import cdiv
from pantile.runtime import host

_WGMMA_STAGES = {8: (5, 6), 16: (5, 5), 32: (4, 5), 64: (3, 4), 96: (6, 4), 128: (6, 4), 160: (5, 4), 192: (5, 3)}
"""For each height, the stages of its narrow tile and its wide one. The compiler swaps the operands of short tiles."""


def tile_height(rows: int, groups: int, dtype: pt.DType) -> int:
    """While groups are short the time goes on reading their matrices, so one tile should hold nearly any group."""
    target, mean = host.target(), rows / max(groups, 1)
    likely = min(mean + 2.5 * math.sqrt(mean) + 2, rows)
    if target is None or dtype is pt.float32:
        return 64
    heights = _WGMMA_STAGES if target.has_async_mma else (16, 32, 64)
    return next((height for height in heights if likely <= height), 128)


def _without_wgmma(call: pt.Call, tile: dict[str, int], warps: int) -> pt.Schedule:
    stages = 4 if call.target.has_cp_async else 2
    return most_stages(call, pt.Schedule(tile=tile, warps=warps, stages=stages, persistent=False, group=8), least=2)


def grouped_gemm(call: pt.Call, matrices: int = 1) -> pt.Schedule:
    """For a kernel that multiplies each tile of rows by so many matrices at once."""
    target, height, width = call.target, call.constants["height"], call.dtypes["a"].bytes
    if width == 4:
        return pt.Schedule(tile={"n": 64, "k": 16}, warps=8, stages=2, group=8)
    if not target.has_async_mma:
        return _without_wgmma(call, {"n": 128 // matrices, "k": 128 // width}, 8 if height > 64 else 4)
    tiles = min(call.sizes["t"], call.sizes["e"] + call.sizes["m"] // height)
    if height <= 64:
        wide, columns, depth = matrices > 1, 64 * matrices, 512 // matrices
    else:
        wide = tiles * cdiv(call.sizes["n"] * matrices, 256) >= target.multiprocessors
        columns, depth = 256 if wide else 128, 128
    schedule = pt.Schedule(
        tile={"n": columns // matrices, "k": depth // width},
        warps=4 if height <= 64 or columns // matrices == 64 else 8,
        stages=_WGMMA_STAGES[height][wide],
        persistent=True,
        group=1 if height <= 64 else 8,
    )
    return most_stages(call, schedule, least=2)


def grouped_outer(call: pt.Call) -> pt.Schedule:
    target, (e, k, n) = call.target, (call.sizes[dim] for dim in "ekn")
    if call.dtypes["a"] is pt.float32:
        return pt.Schedule(tile={"k": 64, "n": 64, "m": 16}, warps=8, stages=2, group=8)
    if not target.has_async_mma:
        return _without_wgmma(call, {"k": 128, "n": 128, "m": 32}, 8)
    if e * cdiv(k, 128) * cdiv(n, 256) < target.multiprocessors:
        return pt.Schedule(tile={"k": 64, "n": 128, "m": 64}, warps=4, stages=4, persistent=False, group=8)
    cluster = {"k": 2} if cdiv(k, 128) % 2 == 0 else {}
    tile = {"k": 128, "n": 256, "m": 64}
    return pt.Schedule(tile=tile, warps=8, stages=4, cluster=cluster, persistent=True, group=8)


def list_tiles(call: pt.Call) -> pt.Schedule:
    lanes = call.target.warp_size
    return pt.Schedule(tile={"e": 4 * lanes, "t": lanes}, warps=1, stages=1)
