"""Schedules of softmax."""

from __future__ import annotations

from functools import partial

import pantile as pt
from pantile.ops._rows import WHOLE, stepped_rows, whole_rows

LONGEST = WHOLE // 2
"""The longest rows that are held whole. Longer ones would leave a multiprocessor one program, and so nothing to load
while that computes."""

LEAST_SPLIT = 4096
MOST_SPLITS = 64


def stepped_backward(call: pt.Call, warps: int = 16) -> pt.Schedule:
    """float32 takes half as many elements a step, since it keeps three sums of each."""
    return stepped_rows(call, "y", 32 // call.dtypes["y"].bytes, warps)


whole_backward = partial(whole_rows, tensor="y", per_thread=16)
split = partial(stepped_rows, warps=8)
split_backward = partial(stepped_backward, warps=8)


def stepped(call: pt.Call) -> pt.Schedule:
    """Programs are few enough that L2 keeps much of their rows for the second pass."""
    return stepped_rows(call, "x", 32, warps=8 if call.sizes["n"] * call.dtypes["x"].bytes <= 96 << 10 else 16)
