"""Schedules of the grouped GEMMs."""

from __future__ import annotations

import pantile as pt


def grouped_gemm(call: pt.Call) -> pt.Schedule:
    """The model cannot see the groups. Persistent blocks share them evenly, and pass over empty tiles at no cost."""
    persistent = call.target.has_async_mma and call.dtypes["a"] is not pt.float32
    return pt.Schedule(persistent=persistent, split={"k": 1} if "tiles" in call.dtypes else {})


def list_tiles(call: pt.Call) -> pt.Schedule:
    lanes = call.target.warp_size
    return pt.Schedule(tile={"e": 4 * lanes, "t": lanes}, warps=1, stages=1)
