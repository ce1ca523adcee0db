"""Schedules of the kernels that quantise."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import by_columns, is_small, power_of_two, whole_rows


def tiles(call: pt.Call, tensor: str = "x", warps: int = 4, per_thread: int = 32) -> pt.Schedule:
    """Tiles of whole blocks, as long as they can be in the direction of memory. A small call's are smaller."""
    rows, columns = call.constants["block"]
    lanes, per_thread = call.target.warp_size, per_thread // 4 if is_small(call) else per_thread
    least = 32 if rows < 0 < columns else 64 if by_columns(call.strides[tensor]) else max(rows, 1)
    least = max(least, rows) if call.sizes["m"] > 1 or rows > 1 else 1
    count = max(warps * lanes * per_thread, least * columns)
    width = max(min(count // least, power_of_two(call.sizes["n"])), columns, 1)
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=max(warps, count // (64 * lanes)), stages=1)


def one_pass(call: pt.Call, tensor: str = "x") -> pt.Schedule:
    return whole_rows(call, tensor) if call.constants["block"][1] < 0 else tiles(call, tensor)


def peaks(call: pt.Call) -> pt.Schedule:
    return tiles(call, warps=8, per_thread=64)
