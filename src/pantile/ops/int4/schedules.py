"""Schedules of the kernels for 4-bit weights."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv, multiprocessors, power_of_two
from pantile.targets import Feature

_ROWS = 64  # of the weights, in a program for few tokens
_RESIDENT = 3  # such programs on one multiprocessor
_LEAST_PART = 1024  # columns


def product(call: pt.Call) -> pt.Schedule:
    target, m = call.target, min(max(power_of_two(call.sizes["m"]), 8), 128)
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"m": 16, "n": 64, "k": 32, "abreast": 1}, warps=4, stages=2, group=1)
    if not target.has(Feature.WARPGROUP_PRODUCT):
        tile = {"m": min(max(m, 16), 32), "n": _ROWS, "k": 128, "abreast": 1}
        return pt.Schedule(tile=tile, warps=4, stages=2 + target.has(Feature.COPY_ASYNC), persistent=False, group=1)
    if m > 32:
        tile = {"m": m, "n": 128, "k": 128, "abreast": 1}
        return pt.Schedule(tile=tile, warps=8, stages=4, lockstep=True, persistent=False, group=1)
    tile = {"m": m, "n": _ROWS, "k": 256, "abreast": 2}
    return pt.Schedule(tile=tile, warps=4, stages=3, lockstep=True, persistent=False, group=1, head_start=5)


def inner_parts(m: int, n: int, k: int, dtype: pt.DType) -> int:
    """Into how many parts to cut k, so that each multiprocessor has warps enough to hide the unpacking."""
    programs, room = (cdiv(n, _ROWS), _RESIDENT) if m <= 32 else (cdiv(m, 128) * cdiv(n, 128), 1)
    return max(min(room * multiprocessors() // max(programs, 1), k // _LEAST_PART), 1)


def weight_cache(m: int) -> str | None:
    return "once" if m <= 32 else None


def repays_unpacking(m: int, dtype: pt.DType) -> bool:
    return m > 256


def unpack(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"n": 32, "k": 256}, warps=4, stages=1)


def reorder(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"m": 1 if call.sizes["m"] <= 64 else 8, "k": 512}, warps=4, stages=1)


def ranges(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"n": 32, "k": min(call.constants["group"] or 128, 128)}, warps=4, stages=1)


def pack(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"n": 16, "w": 16}, warps=4, stages=1)
