"""Schedules of the kernels that quantise."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import by_columns, is_small, power_of_two, whole_rows


def _tiles(call: pt.Call, tensor: str, warps: int, per_thread: int) -> pt.Schedule:
    """Tiles of whole blocks, as long as they can be in the direction of memory."""
    rows, columns = call.constants["block"]
    lanes = call.target.warp_size
    least = 32 if rows < 0 < columns else 64 if by_columns(call.strides[tensor]) else max(rows, 1)
    least = max(least, rows) if call.sizes["m"] > 1 or rows > 1 else 1
    count = max(warps * lanes * per_thread, least * columns)
    width = max(min(count // least, power_of_two(call.sizes["n"])), columns, 1)
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=max(warps, count // (64 * lanes)), stages=1)


def one_pass(call: pt.Call, tensor: str = "x") -> pt.Schedule:
    per_thread = 8 if is_small(call) else 32
    if call.constants["block"][1] < 0:
        return whole_rows(call, tensor, per_thread)
    return _tiles(call, tensor, 4, per_thread)


def peaks(call: pt.Call) -> pt.Schedule:
    return _tiles(call, "x", 8, 16 if is_small(call) else 64)


def second_pass(call: pt.Call) -> pt.Schedule:
    return _tiles(call, "x", 4, 8 if is_small(call) else 32)
