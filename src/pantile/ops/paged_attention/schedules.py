"""Tiles and schedules of the operators on paged caches."""

from __future__ import annotations

from typing import NamedTuple

import pantile as pt
from pantile.ops import _fitting
from pantile.ops._rows import power_of_two
from pantile.ops.attention.work import head_tile
from pantile.targets import Target

_FEW_ROWS = 16


class Tiling(NamedTuple):
    """A multiprocessor gets `resident` programs, if they fit. `Layout` explains the rest."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int


class Need(NamedTuple):
    """What a tiling depends on. `rows` is the most that a sequence can have."""

    rows: int
    keys: int
    outputs: int
    dtype: pt.DType
    cached: pt.DType
    page: int


def tilings(need: Need, target: Target | None) -> list[Tiling]:
    """The best first."""
    if target is None:
        return [Tiling(min(power_of_two(need.rows), 256), 128, 4, 1, 1)]
    if need.dtype is pt.float32:
        return [Tiling(size, size, 4, 1, 2) for size in (32, 16, 8) if size < 32 or need.rows > _FEW_ROWS]
    if not target.has_cp_async:  # tiles wait in registers, and only one is in shared memory
        warps = 256 // target.warp_size
        tall = [Tiling(64, 32, warps, 2, 2)] if need.rows > _FEW_ROWS and need.outputs <= 128 else []
        steps = [keys for keys in (64, 32, 16) if keys * need.keys <= 8192 or keys == 16]
        return [*tall, *(Tiling(16, keys, warps if need.outputs > 128 else 4, 2, 2) for keys in steps)]
    deep = 3 if need.cached is need.dtype else 2  # converting takes the time, and a third program hides it
    few = [Tiling(16, 64, 4, deep, 3), Tiling(16, 32, 4, 2, 3), Tiling(16, 16, 2, 2, 1)]
    if target.shared_bytes < 128 << 10 and need.keys > 64:  # longer steps would leave room for only one program
        few = few[1:]
    if need.rows <= _FEW_ROWS:
        return few
    if max(need.keys, need.outputs) > 256:
        return [*(Tiling(64, keys, 8, 2, 1) for keys in (64, 32) if target.has_async_mma), *few]
    wide = need.page % 64 == 0 and need.outputs <= 128  # or the producer warp has too many boxes to place
    tall = [Tiling(128, 128, 8, 2, 1)] * wide + [Tiling(128, 64, 8, 4, 1)]
    return [*tall * (target.has_async_mma and need.rows > 64), Tiling(64, 64, 4, 2, 2), Tiling(64, 32, 4, 2, 2), *few]


def attention(call: pt.Call) -> pt.Schedule:
    layout = call.constants["layout"]
    tile = {dim: head_tile(call.sizes[dim]) for dim in "der" if dim in call.sizes}
    boxes = layout.piece > 1
    tall = layout.rows >= 128 and boxes and call.dtypes["k"] is call.dtypes["q"]
    schedule = pt.Schedule(
        tile=tile, warps=layout.warps, stages=layout.stages, loader=boxes, overlap=tall, turns=tall, persistent=False
    )
    return _fitting.most_stages(call, schedule, least=2)


def plan(call: pt.Call) -> pt.Schedule:
    """Its time is that of one thread's instructions, so a thread has one item."""
    warps = 1 if call.sizes["i"] <= call.target.warp_size else 8
    return pt.Schedule(tile={"i": warps * call.target.warp_size}, warps=warps, stages=1)


def combine(call: pt.Call) -> pt.Schedule:
    """Its time goes on latency, so a step loads as many partials as an item is likely to have."""
    if call.sizes["m"] > _FEW_ROWS and call.sizes["e"] >= 512 and call.target.has_async_mma:  # few, and whole rows
        return pt.Schedule(tile={"w": 2, "m": 8, "e": 512}, warps=4, stages=1)
    if call.sizes["m"] > _FEW_ROWS:
        partials, rows = 4, 16 if call.target.has_tma else 8  # for older chips ptxas spills with 16
    elif "items" in call.dtypes:
        partials, rows = 16 if call.sizes["w"] > 3 * call.sizes["i"] else 4, 4
    else:
        partials, rows = 32, 1
    return pt.Schedule(tile={"w": partials, "m": rows, "e": 128}, warps=4, stages=1)
