"""Schedules of the matrix product, and the model of its cost that chooses among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pantile as pt
from pantile.ops._rows import cdiv, row_count
from pantile.runtime import host
from pantile.targets import Feature, Target


class Shape(NamedTuple):
    """A tile on tensor cores. `speed` is its rate in a full wave, as a share of the best tile's."""

    m: int
    n: int
    warps: int
    stages: int
    speed: float
    depth: int = 128  # bytes of k in a step


STREAMED = (
    Shape(128, 256, 8, 4, 1.0),
    Shape(128, 192, 8, 4, 0.96),
    Shape(128, 128, 8, 5, 0.88),
    Shape(64, 128, 4, 6, 0.65),
    Shape(64, 64, 4, 8, 0.42),
    Shape(64, 32, 4, 8, 0.24),
    Shape(16, 64, 4, 8, 0.14),
)

WARPGROUPS = (
    *STREAMED[:3],
    Shape(128, 96, 8, 7, 0.75),
    Shape(128, 64, 8, 4, 0.62, 256),
    Shape(128, 48, 8, 4, 0.5, 256),
    Shape(64, 128, 4, 4, 0.65, 256),
    Shape(64, 64, 4, 6, 0.45, 256),
    Shape(64, 48, 4, 7, 0.38, 256),
    Shape(64, 32, 4, 8, 0.28, 256),
    Shape(32, 64, 4, 4, 0.29, 256),
    Shape(16, 64, 4, 5, 0.17, 256),
)

PREFETCHED = {
    64: (Shape(256, 256, 8, 2, 1.0), Shape(128, 128, 4, 2, 0.8), Shape(64, 64, 4, 2, 0.4), Shape(32, 64, 4, 2, 0.25)),
    32: (Shape(128, 128, 8, 2, 1.0), Shape(64, 64, 4, 2, 0.6), Shape(32, 64, 4, 2, 0.35)),
}
"""By warp size, for chips that fetch the next tiles through registers. These speeds are estimates, not timings."""

SCALAR = (Shape(128, 128, 8, 2, 0.06, 64), Shape(64, 64, 8, 2, 0.04, 64))

# Times are in microseconds, on Hopper. Only their ratios matter.
_PRODUCTS = 6.3e6  # bytes of k, times rows and columns, that a multiprocessor gets through
_BANDWIDTH = 3.2e4  # bytes of memory, for each multiprocessor
_FINISH = 2.0  # the launch that adds up shares
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_LEAST_PART = 1024  # bytes of k
_HEAD_START = 128 << 10  # bytes that a program asks into the cache early
SHARES_AT_ONCE = 4


def _shapes(target: Target, dtype: pt.DType) -> Sequence[Shape]:
    if dtype is pt.float32:
        return SCALAR
    if target.has(Feature.WARPGROUP_PRODUCT):
        return WARPGROUPS
    return STREAMED if target.has(Feature.COPY_ASYNC) else PREFETCHED[target.warp_size]


class Work(NamedTuple):
    """Products of `[m, k]` by `[k, n]`, where `depth` is the bytes of k."""

    batch: int
    m: int
    n: int
    depth: int

    def programs(self, shape: Shape) -> int:
        return self.batch * cdiv(self.m, shape.m) * cdiv(self.n, shape.n)

    def time(self, shape: Shape, parts: int, width: int) -> float:
        """On so many multiprocessors. The slower of arithmetic and memory counts, and a little of the other."""
        waves = cdiv(self.programs(shape) * parts, width)
        arithmetic = waves * shape.m * shape.n * self.depth / parts / shape.speed / _PRODUCTS
        memory = self.batch * (self.m + self.n) * self.depth / width / _BANDWIDTH
        shares = _FINISH + 8 * parts * self.batch * self.m * self.n / width / _BANDWIDTH if parts > 1 else 0
        return max(arithmetic, memory) + 0.1 * min(arithmetic, memory) + shares


def inner_parts(work: Work, dtype: pt.DType) -> int:
    """Into how many parts to cut k, when the result has too few tiles to fill the machine."""
    target = host.target()
    if target is None:
        return 1
    width = target.multiprocessors
    choices = [
        (work.time(shape, parts, width), parts)
        for shape in _shapes(target, dtype)
        for parts in _PARTS
        if parts == 1 or (0 < work.programs(shape) * parts <= width and work.depth >= parts * _LEAST_PART)
    ]
    return min(choices)[1]


def product(call: pt.Call) -> pt.Schedule:
    sizes, target, size = call.sizes, call.target, call.dtypes["a"].bytes
    work = Work(row_count(call) // max(sizes["m"], 1), sizes["m"], sizes["n"], max(sizes["k"], 1) * size)
    parts, width = sizes.get("p", 1), target.multiprocessors
    best = min(_shapes(target, call.dtypes["a"]), key=lambda shape: work.time(shape, parts, width))
    tile = {"m": best.m, "n": best.n, "k": best.depth // size}
    if size == 4 or not target.has(Feature.COPY_ASYNC):
        return pt.Schedule(tile=tile, warps=best.warps, stages=best.stages, persistent=False, group=8)
    waves = work.programs(best) * parts > width and target.has(Feature.TENSOR_COPY)
    paired = waves and best.m == 128 and (cdiv(work.m, 128) % 2 == 0 or work.m > 2048)
    return pt.Schedule(
        tile=tile,
        warps=best.warps,
        stages=min(best.stages, (target.shared_bytes - 1024) // (best.depth * (best.m + best.n))),
        cluster={"m": 2} if paired else {},
        persistent=waves,
        group=8,
        head_start=_HEAD_START // (best.depth * best.n) if work.m <= 512 else None,
    )


def is_turned(m: int, n: int) -> bool:
    """Whether a tile is computed transposed. Matrix instructions take few columns more readily than few rows."""
    return m % 64 != 0 and n % 64 == 0


def reads_once(m: int) -> bool:
    """Whether one program alone reads each tile of the right operand, which then need not stay in the cache."""
    return m <= 64


def finish(call: pt.Call) -> pt.Schedule:
    rows = 1 if row_count(call) * call.sizes["n"] <= 1024 * 8 * call.target.multiprocessors else 2
    return pt.Schedule(tile={"m": rows, "n": 512}, warps=4, stages=1)


def repays_packing(size: int, reuse: int) -> bool:
    """Whether to copy an operand into aligned rows, given how many products each of its elements is in."""
    return reuse >= 128 and size * reuse >= 1 << 24
