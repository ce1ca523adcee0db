"""Schedules of softmax."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import WHOLE, is_small, stepped_rows, whole_rows

LONGEST, LONGEST_BACKWARD = WHOLE, WHOLE // 2
"""The longest rows that are held whole."""

LEAST_PART = 4096
MOST_PARTS = 64


def whole(call: pt.Call) -> pt.Schedule:
    return whole_rows(call, "x", 8 if is_small(call) else 32)


def whole_backward(call: pt.Call) -> pt.Schedule:
    return whole_rows(call, "y", 8 if is_small(call) else 16)


def stepped(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "x", 32)


def stepped_backward(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "y", 16)


def shared(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "x", 16, warps=8)


def shared_backward(call: pt.Call) -> pt.Schedule:
    return stepped_rows(call, "y", 16, warps=8)
