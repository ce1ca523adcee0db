"""What constrains the schedule of the sums."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._rows import by_columns, power_of_two

_LEAST_SPLIT = 32768  # elements in a row
_FEW = 128  # rows, which leave a chip partly idle


def sums(call: pt.Call) -> pt.Schedule:
    """Many short rows share one compile, where the scheduler would fit a tile to each number of them."""
    n = call.sizes["n"]
    if _tpu.is_tpu(call.target) or by_columns(call.strides["x"]) or n >= _LEAST_SPLIT:
        return _tpu.rows(call)
    warps, thread_bytes = (4, 64) if call.sizes["m"] > _FEW else (8, 16 if n <= 2048 else 64)
    count = warps * call.target.warp_size * thread_bytes // call.dtypes["x"].bytes
    width = min(count, power_of_two(n))
    return pt.Schedule(tile={"m": count // width, "n": width}, warps=warps, stages=1)
