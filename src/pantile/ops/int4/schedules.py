"""Schedules of the kernels for 4-bit weights."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv, multiprocessors, power_of_two
from pantile.targets import Feature


def product(call: pt.Call) -> pt.Schedule:
    m = min(max(power_of_two(call.sizes["m"]), 8), 128)
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"m": 16, "n": 64, "k": 32, "abreast": 1}, warps=4, stages=2, group=1)
    tile = {"m": m, "n": 128, "k": 256 if m <= 32 else 128, "abreast": 2 if m <= 32 else 1}
    return pt.Schedule(tile=tile, warps=8, stages=3, persistent=False, group=1)


def inner_parts(m: int, n: int, k: int, dtype: pt.DType) -> int:
    return 1


def weight_cache(m: int) -> str | None:
    return None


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
