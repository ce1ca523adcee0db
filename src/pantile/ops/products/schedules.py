"""Schedules of the matrix product."""

from __future__ import annotations

import math
from typing import NamedTuple

import pantile as pt
from pantile.ops._rows import cdiv, multiprocessors, row_count
from pantile.targets import Feature


class Shape(NamedTuple):
    """A tile on tensor cores. `speed` is its rate in a full wave, as a share of the best tile's."""

    m: int
    n: int
    warps: int
    stages: int
    speed: float


SHAPES = (
    Shape(128, 256, 8, 4, 1.0),
    Shape(128, 192, 8, 4, 0.96),
    Shape(128, 128, 8, 5, 0.88),
    Shape(64, 128, 4, 6, 0.65),
    Shape(64, 64, 4, 8, 0.42),
    Shape(64, 32, 4, 8, 0.24),
)

PREFETCHED = {
    64: (Shape(256, 256, 8, 2, 1.0), Shape(128, 128, 4, 2, 0.8), Shape(64, 64, 4, 2, 0.4), Shape(32, 64, 4, 2, 0.25)),
    32: (Shape(128, 128, 8, 2, 1.0), Shape(64, 64, 4, 2, 0.6), Shape(32, 64, 4, 2, 0.35)),
}
"""By warp size, for chips that fetch the next tiles through registers. These speeds are estimates, not timings."""


def product(call: pt.Call) -> pt.Schedule:
    m, n, width = call.sizes["m"], call.sizes["n"], call.target.multiprocessors
    batch = row_count(call) // max(m, 1)
    if call.dtypes["a"] is pt.float32:
        side = 128 if batch * cdiv(m, 128) * cdiv(n, 128) >= width and min(m, n) > 64 else 64
        return pt.Schedule(tile={"m": side, "n": side, "k": 16}, warps=8, stages=2, group=8)

    def programs(shape: Shape) -> int:
        return batch * cdiv(m, shape.m) * cdiv(n, shape.n)

    if not call.target.has(Feature.COPY_ASYNC):
        shapes = PREFETCHED[call.target.warp_size]
        best = min(shapes, key=lambda shape: cdiv(programs(shape), width) * shape.m * shape.n / shape.speed)
        tile = {"m": best.m, "n": best.n, "k": 128 // call.dtypes["a"].bytes}
        return pt.Schedule(tile=tile, warps=best.warps, stages=best.stages, persistent=False, group=8)

    best = min(SHAPES, key=lambda shape: cdiv(programs(shape), width) * shape.m * shape.n / shape.speed)
    tile = {"m": best.m, "n": best.n, "k": 128 // call.dtypes["a"].bytes}
    stages = min(best.stages, (call.target.shared_bytes - 1024) // (128 * (best.m + best.n)))
    waves = programs(best) > width and call.target.has(Feature.TENSOR_COPY)
    cluster = {"m": 2} if waves and best.m == 128 and (cdiv(m, 128) % 2 == 0 or m > 2048) else {}
    return pt.Schedule(tile=tile, warps=best.warps, stages=stages, cluster=cluster, persistent=waves, group=8)


invariant = product
SHARES_AT_ONCE = 4


def is_turned(m: int, n: int) -> bool:
    """Whether a tile is computed transposed. Matrix instructions take few columns more readily than few rows."""
    return m % 64 != 0 and n % 64 == 0


def reads_once(m: int) -> bool:
    return False


def finish(call: pt.Call) -> pt.Schedule:
    rows = 1 if row_count(call) * call.sizes["n"] <= 1024 * 8 * call.target.multiprocessors else 2
    return pt.Schedule(tile={"m": rows, "n": 512}, warps=4, stages=1)


def inner_parts(batch: tuple[int, ...], m: int, n: int, k: int) -> int:
    """Into how many equal parts to cut k, when the result has too few tiles to fill the machine."""
    programs, parts = math.prod(batch) * cdiv(m, 64) * cdiv(n, 64), 1
    while 0 < 2 * parts * programs <= multiprocessors() and k % (128 * parts) == 0 and k >= 2048 * parts:
        parts *= 2
    return parts


def repays_packing(size: int, reuse: int) -> bool:
    """Whether to copy an operand into aligned rows, given how many products each of its elements is in."""
    return reuse >= 128 and size * reuse >= 1 << 24
