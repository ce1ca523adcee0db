"""Schedules of the sums."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._rows import by_columns, is_small, power_of_two, row_parts
from pantile.runtime.host import Array

_LEAST_SPLIT = 32768  # below this many elements to a program, a second launch costs more than splitting a row saves
_ABREAST = 128  # rows in a program, where it is they that are contiguous
_LONG = 16  # steps that repay a ring


def splits(x: Array) -> int:
    return row_parts(x, _LEAST_SPLIT, 2 if by_columns(x.strides) else 16, _ABREAST)


def sums(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _tpu.rows(call, whole=False)
    small, columns = is_small(call), by_columns(call.strides["x"])
    warps, thread_bytes = 8 if small or columns else 4, 16 if small and call.sizes["n"] <= 2048 else 64
    count = warps * call.target.warp_size * thread_bytes // call.dtypes["x"].bytes
    width = min(count // _ABREAST if columns else count, power_of_two(call.sizes["n"]))
    long = call.sizes["n"] >= _LONG * width * call.sizes.get("p", 1)
    stages = 6 if columns and long and call.target.has_tma else 1
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=warps, stages=stages)
