"""Schedules of the norms."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._fitting import most_stages
from pantile.ops._rows import WHOLE, by_columns, cdiv, multiprocessors, power_of_two, stepped_rows, whole_rows

LONGEST, LONGEST_BACKWARD = WHOLE // 2, WHOLE // 4
"""The longest rows that are held whole. An element takes two registers forward, and four backward."""

_A_WARP_EACH = range(513, 769)  # rows that two warps would share badly

projections = partial(stepped_rows, warps=8)


def backward(call: pt.Call) -> pt.Schedule:
    if "dx" not in call.dtypes or "slope" in call.dtypes:
        return projections(call)
    n, crosswise = call.sizes["n"], by_columns(call.strides["x"])
    per_thread = 32 if n in _A_WARP_EACH and not crosswise else 16
    schedule = whole_rows(call, "x", per_thread, if_small=per_thread)
    if "p" not in call.sizes or n <= 256 or crosswise or not call.target.has_cp_async:
        return schedule
    # The parameters' sums leave registers for few programs, so each must ask for its rows several steps ahead.
    return most_stages(call, replace(schedule, stages=4), blocks=int(_resident(n)))


def _resident(n: int) -> float:
    """How many programs of the backward kernel a multiprocessor holds."""
    return 2 if n in _A_WARP_EACH else 8192 / max(power_of_two(n), 2048)


def backward_splits(shape: tuple[int, ...]) -> int:
    """Among how many programs the rows are split: as many as are resident at once."""
    if _tpu.on_tpu():
        return 1
    *batch, m, n = shape
    resident = int(multiprocessors() * _resident(n))
    return max(min(resident // max(math.prod(batch), 1), cdiv(m, max(2048 // max(n, 1), 1))), 1)


def parameters(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _tpu.rows(call, whole=False, m="p")
    return pt.Schedule(tile={"p": 256, "n": 32}, warps=8, stages=1)
