"""Schedules of the norms."""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops._rows import WHOLE, cdiv, is_small, multiprocessors, stepped_rows, whole_rows

LONGEST, LONGEST_BACKWARD = WHOLE // 2, WHOLE // 4
"""The longest rows that are held whole. An element takes two registers forward, and four backward."""


def whole(call: pt.Call) -> pt.Schedule:
    return whole_rows(call, "x", 8 if is_small(call) else 32)


def stepped(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "x", 16)


def projections(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "x", 16, warps=8)


def backward(call: pt.Call) -> pt.Schedule:
    if "dx" in call.dtypes and "slope" not in call.dtypes:
        return whole_rows(call, "x", 16)
    return stepped_rows(call, "x", 16, warps=8)


def backward_parts(shape: tuple[int, ...]) -> int:
    """Among how many programs the rows are shared: as many as are resident at once, at 16 elements to a thread."""
    *batch, m, n = shape
    resident = multiprocessors() * 8192 // max(n, 2048)
    return max(min(resident // max(math.prod(batch), 1), cdiv(m, max(2048 // max(n, 1), 1))), 1)


def parameters(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"p": 256, "n": 32}, warps=8, stages=1)
