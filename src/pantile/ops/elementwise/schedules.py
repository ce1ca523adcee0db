"""Schedules of the kernels that work element by element."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._rows import by_columns, is_small, power_of_two


def elements(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _tpu.rows(call, whole=False)
    if any(by_columns(strides) for strides in call.strides.values() if len(strides) > 1):
        return pt.Schedule(tile={"m": 64, "n": 64}, warps=8)
    warps, thread_bytes = 4, 16 if is_small(call) else 32
    count = warps * call.target.warp_size * thread_bytes // max(dtype.bytes for dtype in call.dtypes.values())
    width = count if call.sizes["m"] == 1 else min(count, power_of_two(call.sizes["n"]))
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=warps)
