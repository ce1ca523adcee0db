"""What constrains the schedules of the scaled GEMM."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt
from pantile.ops._fitting import fastest, most_stages
from pantile.ops._rows import cdiv
from pantile.ops._tilings import Family, Rates, Tiling, choose
from pantile.ops.scaled_gemm.scaling import BLOCK

_FEW = 32  # tokens
_SHORT = 4096  # of k

_TILINGS = (
    Tiling(8, 64, 256, 4, 5, 112, 112),
    Tiling(16, 64, 256, 4, 5, 122, 121),
    Tiling(16, 128, 256, 8, 5, 187),
    Tiling(16, 192, 128, 12, 7, 348),
    Tiling(32, 64, 256, 4, 4, 147, 146),
    Tiling(32, 128, 256, 8, 5, 264),
    Tiling(64, 32, 256, 4, 8, 114),
    Tiling(64, 48, 256, 4, 7, 145),
    Tiling(64, 64, 128, 4, 6, 183, 183),
    Tiling(64, 64, 256, 4, 6, 167),
    Tiling(64, 96, 128, 4, 10, 276),
    Tiling(64, 128, 128, 4, 8, 321),
    Tiling(64, 192, 128, 4, 6, 446),
    Tiling(128, 32, 128, 8, 10, 159),
    Tiling(128, 64, 128, 8, 8, 256),
    Tiling(128, 96, 128, 8, 7, 337),
    Tiling(128, 112, 128, 8, 6, 403),
    Tiling(128, 128, 128, 8, 6, 418),
    Tiling(128, 160, 128, 8, 5, 523),
    Tiling(128, 192, 128, 8, 4, 592),
    Tiling(128, 256, 128, 8, 4, 752),
    Tiling(192, 128, 128, 12, 4, 590),
)
_RATES = Rates(2800, 28200, 3.83, 0.264, ((226, 0.0197), (457, 0.184), (618, 0.0249)), (787, 0.00254))
_PROMOTED = Family(_TILINGS, _RATES, 1, 1)
_NARROW = Family(tuple(each for each in _TILINGS if each.n <= BLOCK), _RATES, 1, 1)
"""Where a step needs more registers: to convert integer sums, or for a scale of each column."""


def scaled(call: pt.Call) -> pt.Schedule:
    """The width decides the strips, and which scales they share."""
    m, n, k, target = call.sizes["m"], call.sizes["n"], call.sizes["k"], call.target
    shared, stepped, promoted = call.constants["scaling"]
    if promoted and any(each.dtypes == (call.dtypes["a"], call.dtypes["b"]) for each in target.async_mma):
        is_tight = (stepped[1] and shared[1] == 1) or not call.dtypes["a"].is_float
        choice = choose(_NARROW if is_tight else _PROMOTED, m, n, k, target.multiprocessors)
        schedule = choice.schedule(strip=_strip(choice.tiling.n))
        if choice.tiling.n == 2 * BLOCK and k <= _SHORT:  # the room of a stage lets the result leave in one piece
            schedule = replace(schedule, stages=3)
        return most_stages(call, schedule, least=2)
    if min(m, n) <= _FEW:
        widths = [16 if n <= 16 else 32 if n <= _FEW else 64]
    elif cdiv(m, 128) * cdiv(n, 128) < target.multiprocessors or not target.has_async_mma:
        widths = [128, 64] if any(stepped) else [128, 96, 64, 48]
    else:
        widths = [128] if any(stepped) else [256, 192, 128]
    tiles = ({"n": width, "strip": _strip(width), "k": BLOCK} for width in widths)
    return fastest(call, (pt.Schedule(tile=tile, lockstep=target.has_async_mma) for tile in tiles))


def _strip(width: int) -> int:
    return BLOCK if width == 2 * BLOCK else width
