"""Schedules of the sums."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import by_columns, is_small, power_of_two

LEAST_PART = 32768
"""Below this many elements to a program, a second launch costs more than sharing a row saves."""


def sums(call: pt.Call) -> pt.Schedule:
    warps, thread_bytes = (8, 16) if is_small(call) and call.sizes["n"] <= 2048 else (8, 64)
    count = warps * call.target.warp_size * thread_bytes // call.dtypes["x"].bytes
    if by_columns(call.strides["x"]):
        width = min(count // 64, power_of_two(call.sizes["n"]))
    else:
        width = min(count, power_of_two(call.sizes["n"]))
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=warps, stages=1)
