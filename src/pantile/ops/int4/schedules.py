"""Schedules of the kernels for 4-bit weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import pantile as pt
from pantile.ops._fitting import most_stages
from pantile.ops._rows import cdiv, power_of_two
from pantile.runtime import host
from pantile.targets import Target


class Shape(NamedTuple):
    """A tile of the weights. It runs at full speed with `resident` programs on a multiprocessor."""

    n: int
    k: int
    warps: int
    stages: int
    abreast: int = 1
    resident: range = range(1, 2)


UNPACK = pt.Schedule(tile={"n": 32, "k": 256}, warps=4, stages=1)

_REDUCTION = 130_000  # what adding up partials costs, in weights that a multiprocessor gets through meanwhile
_LEAST_SPLIT = 1024  # columns


def _tokens(target: Target, m: int) -> int:
    least, most = (8, 128) if target.has_async_mma else (16, 32)
    return min(max(power_of_two(m), least), most)


def _shapes(target: Target, m: int) -> Sequence[Shape]:
    if not target.has_async_mma:
        return [Shape(64, 128, 4, 2 + target.has_cp_async + target.has_tma, resident=range(3, 5))]
    if m <= 16:
        return [Shape(256, 256, 16, 4, 2), Shape(64, 512, 4, 2, 2, range(2, 4))]
    if m <= 32:
        return [Shape(256, 256, 8, 3, 2), Shape(64, 256, 4, 3, 2, range(3, 4))]
    return [Shape(256, 128, 8, 5), Shape(128, 128, 8, 6)] if m <= 64 else [Shape(128, 128, 8, 4)]


def _cost(target: Target, m: int, n: int, k: int, shape: Shape, splits: int) -> float:
    """Unpacking takes the time, so this counts the weights of the busiest multiprocessor."""
    load = cdiv(cdiv(m, _tokens(target, m)) * cdiv(n, shape.n) * splits, target.multiprocessors)
    if splits > 1 and load >= shape.resident.stop:
        return math.inf
    uneven = 1.15 if load >= shape.resident.stop > 2 else 1
    reduction = _REDUCTION * (1 + splits * m / 64) if splits > 1 else 0
    return max(load, shape.resident.start) * uneven * shape.n * k / splits + reduction


def gemm(call: pt.Call) -> pt.Schedule:
    target, (m, n, k, splits) = call.target, (call.sizes[dim] for dim in "mnkp")
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"m": 16, "n": 64, "k": 32, "abreast": 1}, warps=4, stages=2, group=1)
    best = min(_shapes(target, m), key=lambda shape: _cost(target, m, n, k, shape, splits))
    schedule = pt.Schedule(
        tile={"m": _tokens(target, m), "n": best.n, "k": best.k, "abreast": best.abreast},
        warps=best.warps,
        stages=best.stages,
        lockstep=target.has_async_mma,
        persistent=False,
        group=1,
    )
    return most_stages(call, schedule, least=min(best.stages, 3), blocks=best.resident[-1])


def k_splits(m: int, n: int, k: int) -> int:
    """The split-K factor that gives each multiprocessor warps enough to hide the unpacking."""
    target = host.target()
    if target is None:
        return 1
    choices = range(1, max(k // _LEAST_SPLIT, 1) + 1)
    return min((_cost(target, m, n, k, shape, splits), splits) for splits in choices for shape in _shapes(target, m))[1]
