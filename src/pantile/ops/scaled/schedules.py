"""Schedules of the scaled product."""

from __future__ import annotations

from typing import NamedTuple

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.targets import Feature

BLOCK = 128
"""The side of a block of elements that share a scale."""
TRICK = ""

_STAGING = 16 * 1024  # shared memory that the rings leave for the result


class Scaling(NamedTuple):
    """How the scales of the two operands enter their product.

    Attributes:
        shared: How many rows have the same scale, with -1 for all.
        stepped: Whether the scales change along k, from block to block.
        promoted: Whether each step's product starts from zero, and is then added in float32.
    """

    shared: tuple[int, ...]
    stepped: tuple[bool, ...]
    promoted: bool


class Shape(NamedTuple):
    """A tile, made `strip` columns at a time. `speed` is its rate in a full wave, as a share of the best tile's."""

    m: int
    n: int
    strip: int
    warps: int
    speed: float


_WARPGROUPS = (
    Shape(128, 256, 128, 8, 1.0),
    Shape(128, 192, 192, 8, 0.96),
    Shape(128, 128, 128, 8, 0.88),
    Shape(128, 64, 64, 8, 0.6),
    Shape(64, 128, 128, 4, 0.55),
    Shape(64, 64, 64, 4, 0.4),
    Shape(64, 32, 32, 4, 0.24),
)
_WARPS = (Shape(128, 128, 128, 8, 1.0), Shape(64, 64, 64, 4, 0.5), Shape(32, 64, 64, 4, 0.3))
"""For chips without warpgroup products. These speeds are estimates, not timings."""


def _shapes(call: pt.Call) -> list[Shape]:
    if not call.target.has(Feature.WARPGROUP_PRODUCT):
        return list(_WARPS)
    shared, stepped, _ = call.constants["scaling"]
    if not stepped[1] or shared[1] < 0:
        return list(_WARPGROUPS)
    # A strip should lie within a block. Where each column has a scale of its own, those take registers as well.
    return [s for s in _WARPGROUPS if BLOCK % s.strip == 0 and (s.n == s.strip or shared[1] > 1)]


PARTS = 1
TURN = False


def is_turned(m: int, n: int) -> bool:
    """Whether to compute the transpose. Matrix instructions take few columns more readily than few rows."""
    return TURN


def inner_parts(m: int, n: int, k: int) -> int:
    return PARTS


def scaled(call: pt.Call) -> pt.Schedule:
    m, n, target = call.sizes["m"], call.sizes["n"], call.target

    def waves(shape: Shape) -> int:
        return cdiv(cdiv(m, shape.m) * cdiv(n, shape.n), target.multiprocessors)

    step = BLOCK  # bytes of shared memory for each row of an operand's tile
    native = any(each.dtypes == (call.dtypes["a"], call.dtypes["b"]) for each in target.matrix)
    widened = 0 if native else 2 * BLOCK
    shapes = [s for s in _shapes(call) if native or (s.n == s.strip and (s.m + s.n) * widened < target.shared_bytes)]
    best = min(shapes, key=lambda shape: waves(shape) * shape.m * shape.n / shape.speed)
    room = target.shared_bytes - (best.m + best.n) * widened - _STAGING * target.has(Feature.WARPGROUP_PRODUCT)
    stages = min(max(room // (step * (best.m + best.n)), 1), 12 if target.has(Feature.TENSOR_COPY) else 4)
    persistent = waves(best) > 1 and target.has(Feature.TENSOR_COPY)
    paired = persistent and best.m == 128 and (cdiv(m, 128) % 2 == 0 or m > 2048)
    return pt.Schedule(
        tile={"m": best.m, "n": best.n, "strip": best.strip, "k": BLOCK},
        warps=best.warps,
        stages=stages if target.has(Feature.COPY_ASYNC) else 2,
        cluster={"m": 2} if paired else {},
        persistent=persistent,
        group=8,
    )
