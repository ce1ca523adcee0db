"""Schedules of softmax."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import WHOLE, is_small, stepped_rows, whole_rows

LONGEST = WHOLE // 2
"""The longest rows that are held whole. Longer ones would leave a multiprocessor one program, and so nothing to load
while that computes."""

LEAST_SPLIT = 4096
MOST_SPLITS = 64


def whole(call: pt.Call) -> pt.Schedule:
    return whole_rows(call, "x", 8 if is_small(call) else 32)


def whole_backward(call: pt.Call) -> pt.Schedule:
    return whole_rows(call, "y", 8 if is_small(call) else 16)


def stepped(call: pt.Call) -> pt.Schedule:
    """Programs are few enough that L2 keeps much of their rows for the second pass."""
    return stepped_rows(call, "x", 32, warps=8 if call.sizes["n"] * call.dtypes["x"].bytes <= 96 << 10 else 16)


def stepped_backward(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "y", 16)


def split(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "x", 16, warps=8)


def split_backward(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "y", 16, warps=8)
