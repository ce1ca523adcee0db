"""Schedules of the grouped GEMMs."""

from __future__ import annotations

import pantile as pt


def grouped_gemm(call: pt.Call) -> pt.Schedule:
    """The list has room for more tiles than there are. A persistent block passes over the rest at no cost."""
    return pt.Schedule(persistent=call.target.has_async_mma and call.dtypes["a"] is not pt.float32, split={"k": 1})


def grouped_outer(call: pt.Call) -> pt.Schedule:
    """Groups differ, but neighbouring programs have the same one, so persistent blocks get even work."""
    return pt.Schedule(persistent=call.target.has_async_mma and call.dtypes["a"] is not pt.float32)


def list_tiles(call: pt.Call) -> pt.Schedule:
    lanes = call.target.warp_size
    return pt.Schedule(tile={"e": 4 * lanes, "t": lanes}, warps=1, stages=1)
