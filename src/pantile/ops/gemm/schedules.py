"""What constrains the schedules of the GEMM."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt
from pantile.ops import _fitting, _tpu
from pantile.ops._rows import power_of_two


def _for_tpu(call: pt.Call, rows: int) -> pt.Schedule:
    return pt.Schedule(tile={"m": rows, **{dim: _tpu.side(call.sizes[dim], 512) for dim in "nk"}})


def gemm(call: pt.Call) -> pt.Schedule:
    return _for_tpu(call, _tpu.side(call.sizes["m"], 512)) if _tpu.is_tpu(call.target) else pt.Schedule()


def invariant(call: pt.Call) -> pt.Schedule:
    """Only tiles of whole warpgroups, with one depth and no split, so that the same instructions make every sum."""
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, _tpu.LANES)
    m, size = call.sizes["m"], call.dtypes["a"].bytes
    depth = 16 if size == 4 else 128 // size
    tiles = [{"m": max(power_of_two(m), 16), "n": 64}] if m <= 32 else [{"m": 64}, {"m": 128}]
    if size == 4:  # on FMAs, a thread that has few sums would add them in another order
        tiles = [{"m": side, "n": side} for side in (64, 128)]
    fixed = pt.Schedule(split={"k": 1}, emulate=False if size == 4 else None)
    choices = (replace(fixed, tile={**x, "k": depth}, warps=max(x["m"] // 16, 4)) for x in tiles)
    return _fitting.fastest(call, choices)
