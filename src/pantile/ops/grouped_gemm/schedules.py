"""Schedules of the grouped GEMMs. The host never sees the groups, so it goes by their mean size."""

from __future__ import annotations

import math

import pantile as pt
from pantile.runtime import host

_WGMMA_HEIGHTS = (8, 16, 32, 64, 96, 128, 160, 192)  # the compiler swaps the operands of short tiles


def tile_height(rows: int, groups: int, dtype: pt.DType) -> int:
    """While groups are short the time goes on reading their matrices, so one tile should hold nearly any group."""
    target, mean = host.target(), rows / max(groups, 1)
    likely = min(mean + 2.5 * math.sqrt(mean) + 2, rows)
    if target is None or dtype is pt.float32:
        return 64
    heights = _WGMMA_HEIGHTS if target.has_async_mma else (16, 32, 64)
    return next((height for height in heights if likely <= height), 128)


def grouped_gemm(call: pt.Call) -> pt.Schedule:
    """The list has room for more tiles than there are. A persistent block passes over the rest at no cost."""
    return pt.Schedule(persistent=call.target.has_async_mma and call.dtypes["a"] is not pt.float32, split={"k": 1})


def grouped_outer(call: pt.Call) -> pt.Schedule:
    """Groups differ, but neighbouring programs have the same one, so persistent blocks get even work."""
    return pt.Schedule(persistent=call.target.has_async_mma and call.dtypes["a"] is not pt.float32)


def list_tiles(call: pt.Call) -> pt.Schedule:
    lanes = call.target.warp_size
    return pt.Schedule(tile={"e": 4 * lanes, "t": lanes}, warps=1, stages=1)
