"""Schedules of the sums."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import by_columns, is_small, power_of_two

CACHE = None
RESIDENT = 8
ABREAST = 128
LEAST_PART = 32768
"""Below this many elements to a program, a second launch costs more than sharing a row saves."""


def sums(call: pt.Call) -> pt.Schedule:
    small, columns = is_small(call), by_columns(call.strides["x"])
    warps, thread_bytes = 8 if small or columns else 4, 16 if small and call.sizes["n"] <= 2048 else 64
    count = warps * call.target.warp_size * thread_bytes // call.dtypes["x"].bytes
    width = min(count // ABREAST if columns else count, power_of_two(call.sizes["n"]))
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=warps, stages=1)
