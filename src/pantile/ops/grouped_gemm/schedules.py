"""Schedules of the grouped GEMMs."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt

_TALL = 96  # rows, from which the widest tile is the fastest


def grouped_gemm(call: pt.Call) -> pt.Schedule:
    """The model cannot see the groups. Persistent blocks share them evenly, and pass over empty tiles at no cost."""
    persistent = call.target.has_async_mma and pt.float32 not in map(call.dtypes.get, ("b", "w_gate"))
    if "tiles" not in call.dtypes:
        return pt.Schedule(persistent=persistent)
    schedule = pt.Schedule(persistent=persistent, split={"k": 1}, group=1)
    height, width = call.constants["height"], 128 if "w_up" in call.dtypes else 256
    programs = call.sizes["t"] * (call.sizes["n"] // width)
    if persistent and height >= _TALL and programs >= 3 * call.target.multiprocessors:
        stages = 4 if height < 192 else 3
        return replace(schedule, tile={"n": width, "k": 64}, warps=8, stages=stages, lockstep=True)
    return schedule


def list_tiles(call: pt.Call) -> pt.Schedule:
    lanes = call.target.warp_size
    return pt.Schedule(tile={"e": 4 * lanes, "t": lanes}, warps=1, stages=1)
