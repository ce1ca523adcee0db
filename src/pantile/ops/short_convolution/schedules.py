"""Schedules of `causal_conv1d`."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import power_of_two

_THREADS = 128


def marching(call: pt.Call, values: int = 32) -> pt.Schedule:
    """A thread has about so many `values` in its window, and at most 16 bytes of a token."""
    taps, lanes = call.constants["taps"], call.target.warp_size
    each = max(min(values // power_of_two(taps), 16 // call.dtypes["x"].bytes), 1)
    if call.constants["ahead"] == 1:
        return pt.Schedule(tile={"c": _THREADS * each}, warps=_THREADS // lanes, stages=1)
    # There is a barrier between two stores to one tensor, at which a lone warp never waits.
    return pt.Schedule(tile={"c": lanes * each}, warps=1, stages=1)


def backward(call: pt.Call) -> pt.Schedule:
    return marching(call, 16)
