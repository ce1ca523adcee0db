"""Schedules of the scaled GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pantile as pt
from pantile.ops._fitting import first_fitting, most_stages
from pantile.ops._rows import cdiv, multiprocessors
from pantile.ops.scaled_gemm.scaling import BLOCK


class Shape(NamedTuple):
    """`speed` is a tile's rate in a full wave, as a fraction of the best one's."""

    m: int
    n: int
    warps: int
    stages: int
    speed: float


_WGMMA = (
    Shape(128, 256, 8, 4, 1.0),
    Shape(192, 128, 12, 5, 0.97),
    Shape(128, 192, 8, 5, 0.96),
    Shape(128, 128, 8, 6, 0.88),
    Shape(128, 96, 8, 7, 0.75),
    Shape(128, 64, 8, 8, 0.6),
    Shape(128, 48, 8, 9, 0.5),
    Shape(64, 128, 4, 8, 0.55),
    Shape(64, 64, 4, 12, 0.4),
    Shape(64, 32, 4, 12, 0.24),
)
_STEPPED = (Shape(192, 128, 12, 5, 1.0), *(s._replace(speed=0.95 * s.speed) for s in _WGMMA[3:]))
"""Scales that change at each step take registers, and a third warpgroup hides the time that they take to apply."""
_WARP_MMA = (Shape(128, 128, 8, 7, 1.0), Shape(64, 64, 4, 12, 0.5), Shape(32, 64, 4, 12, 0.3))
"""For chips without wgmma. These speeds are estimates, not timings."""

_WIDEST_STRIP = 192  # a wider tile is made 128 columns at a time
_FEW = 32  # tokens
_LEAST_SPLIT = 1024  # columns


def _shapes(call: pt.Call) -> Sequence[Shape]:
    if not call.target.has_async_mma:
        return _WARP_MMA
    shared, stepped, _ = call.constants["scaling"]
    if stepped[1] and shared[1] > 0:  # a strip lies within a block, and a scale for each column takes registers
        return [s for s in _STEPPED if BLOCK % s.n == 0 and (s.warps <= 8 or shared[1] > 1)]
    return _STEPPED if any(stepped) else _WGMMA


def k_splits(m: int, n: int, k: int, stepped: bool) -> int:
    """The split-K factor. Each step waits for its MMA and its scales, so small tiles need company."""
    resident = (4 if stepped else 2) if m <= _FEW else 1
    return max(min(resident * multiprocessors() // (cdiv(m, 64) * cdiv(n, 64)), k // _LEAST_SPLIT), 1)


def scaled(call: pt.Call) -> pt.Schedule:
    m, n, splits, target = call.sizes["m"], call.sizes["n"], call.sizes.get("s", 1), call.target

    def waves(shape: Shape) -> int:
        return cdiv(cdiv(m, shape.m) * cdiv(n, shape.n) * splits, target.multiprocessors)

    def tiled(shape: Shape, resident: int = 1) -> pt.Schedule:
        schedule = pt.Schedule(
            tile={"m": shape.m, "n": shape.n, "strip": 128 if shape.n > _WIDEST_STRIP else shape.n, "k": BLOCK},
            warps=shape.warps,
            stages=shape.stages // resident if target.has_tma else 4 if target.has_cp_async else 2,
            lockstep=target.has_async_mma,
            persistent=resident == 1 and waves(shape) > 1 and target.has_tma,
            group=8,
        )
        return most_stages(call, schedule, least=1 if target.has_cp_async else 2, blocks=resident)

    if target.has_async_mma and min(m, n) <= _FEW:
        few, stages = (16, 21) if (n if n <= _FEW else m) <= 16 else (32, 17)  # of all the resident blocks together
        shape = Shape(64, few, 4, stages, 1.0) if n <= _FEW else Shape(few, 64, 4, stages, 1.0)
        return tiled(shape, min(max(waves(shape), 2), 4))
    native = any(each.dtypes == (call.dtypes["a"], call.dtypes["b"]) for each in target.mma)
    shapes = [shape for shape in _shapes(call) if native or shape.n <= _WIDEST_STRIP]
    shapes.sort(key=lambda shape: waves(shape) * shape.m * shape.n / shape.speed)
    # Without cp.async it takes a second block to hide the loads.
    return first_fitting(call, map(tiled, shapes), blocks=1 if target.has_cp_async else 2)
