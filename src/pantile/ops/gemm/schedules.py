"""GEMM schedules, and the cost model that chooses among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._fitting import most_stages
from pantile.ops._rows import cdiv, row_count
from pantile.runtime import host
from pantile.targets import Target


class Shape(NamedTuple):
    """A tile on tensor cores. `speed` is its rate in a full wave, as a fraction of the best tile's."""

    m: int
    n: int
    warps: int
    stages: int
    speed: float
    depth: int = 128  # bytes of k in a step


MMA_SYNC = (
    Shape(128, 256, 8, 4, 1.0),
    Shape(128, 192, 8, 4, 0.96),
    Shape(128, 128, 8, 5, 0.88),
    Shape(64, 128, 4, 6, 0.65),
    Shape(64, 64, 4, 8, 0.42),
    Shape(64, 32, 4, 8, 0.24),
    Shape(16, 64, 4, 8, 0.14),
)

WGMMA = (
    *MMA_SYNC[:2],
    Shape(128, 224, 8, 4, 0.96),
    Shape(128, 128, 8, 6, 0.93),
    Shape(128, 96, 8, 7, 0.85),
    Shape(128, 64, 8, 8, 0.7),
    Shape(128, 48, 8, 9, 0.6),
    Shape(64, 128, 4, 4, 0.72, 256),
    Shape(64, 96, 4, 5, 0.68, 256),
    Shape(64, 64, 4, 6, 0.55, 256),
    Shape(64, 48, 4, 7, 0.45, 256),
    Shape(64, 32, 4, 8, 0.32, 256),
    Shape(48, 64, 4, 7, 0.42, 256),
    Shape(32, 64, 4, 8, 0.32, 256),
    Shape(32, 48, 6, 10, 0.2, 256),
    Shape(16, 64, 4, 5, 0.2, 512),
    Shape(16, 48, 6, 6, 0.13, 512),
    Shape(8, 64, 4, 5, 0.11, 512),
)

PREFETCHED = {
    64: (Shape(256, 256, 8, 2, 1.0), Shape(128, 128, 4, 2, 0.8), Shape(64, 64, 4, 2, 0.4), Shape(32, 64, 4, 2, 0.25)),
    32: (Shape(128, 128, 8, 2, 1.0), Shape(64, 64, 4, 2, 0.6), Shape(32, 64, 4, 2, 0.35)),
}
"""By warp size, for chips that fetch the next tiles through registers. These speeds are estimates, not timings."""

SCALAR = (Shape(128, 128, 8, 2, 0.06, 64), Shape(64, 64, 8, 2, 0.04, 64))

# Times are in microseconds, on Hopper. Only their ratios matter.
_MMA_RATE = 6.3e6  # bytes of k, times rows and columns, that a multiprocessor gets through
_BANDWIDTH = 3.2e4  # bytes of memory, for each multiprocessor
_MOST_BANDWIDTH = 6.6e4  # that one multiprocessor draws when others are idle
_UNEVEN = 0.83  # the fraction of memory's speed that is reached when multiprocessors have unequal work
_COPIES = 9.5e4  # bytes that a multiprocessor copies from L2
_FILLING = 5  # how much longer TMA takes over a row outside its tensor
_REDUCTION = 1.8  # the launch that adds up partials
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_LEAST_SPLIT = 1024  # bytes of k
PARTIALS_AT_ONCE = 4


def tile_shapes(target: Target, dtype: pt.DType, m: int) -> Sequence[Shape]:
    if dtype is pt.float32:
        return SCALAR
    if target.has_async_mma:
        return [shape for shape in WGMMA if shape.m >= min(m, 64)]
    return MMA_SYNC if target.has_cp_async else PREFETCHED[target.warp_size]


class Work(NamedTuple):
    """GEMMs of `[m, k]` by `[k, n]`, where `depth` is the bytes of k."""

    batch: int
    m: int
    n: int
    depth: int

    def programs(self, shape: Shape) -> int:
        return self.batch * cdiv(self.m, shape.m) * cdiv(self.n, shape.n)

    def is_paired(self, shape: Shape, splits: int, width: int) -> bool:
        """Whether two programs, one above the other, share each tile of the right operand."""
        rows = cdiv(self.m, shape.m)
        if self.programs(shape) * splits <= width:
            return rows == 2 and shape.m >= 64
        return shape.m == 128 and (rows % 2 == 0 or self.m > 2048)

    def time(self, shape: Shape, splits: int, width: int) -> float:
        """On so many multiprocessors. The slowest of arithmetic, memory and copies counts, and a little of the rest."""
        programs = self.programs(shape) * splits
        length = cdiv(programs, width) * self.depth / splits  # of k, in the busiest multiprocessor
        arithmetic = length * shape.m * shape.n / shape.speed / _MMA_RATE
        outside = -self.m % shape.m / cdiv(max(self.m, 1), shape.m)
        copies = length * (shape.m + outside * (_FILLING - 1) + shape.n / (1 + self.is_paired(shape, splits, width)))
        bandwidth = min(width * _BANDWIDTH, max(programs, 1) * _MOST_BANDWIDTH)
        bandwidth *= _UNEVEN if 0.5 < programs / width < 0.8 or 1 < programs / width < 1.6 else 1
        times = arithmetic, copies / _COPIES, self.batch * (self.m + self.n) * self.depth / bandwidth
        reduction = _REDUCTION + 8 * splits * self.batch * self.m * self.n / width / _BANDWIDTH if splits > 1 else 0
        return 0.9 * max(times) + 0.1 * sum(times) + reduction


def k_splits(work: Work, dtype: pt.DType) -> int:
    """The split-K factor, for when the result has too few tiles to fill the machine."""
    target = host.target()
    if target is None or _tpu.is_tpu(target):
        return 1
    width = target.multiprocessors
    choices = [
        (work.time(shape, splits, width), splits)
        for shape in tile_shapes(target, dtype, work.m)
        for splits in _SPLITS
        if splits == 1 or (0 < work.programs(shape) * splits <= width and work.depth >= splits * _LEAST_SPLIT)
    ]
    return min(choices)[1]


def _for_tpu(call: pt.Call, rows: int) -> pt.Schedule:
    return pt.Schedule(tile={"m": rows, **{dim: _tpu.side(call.sizes[dim], 512) for dim in "nk"}})


def gemm(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, _tpu.side(call.sizes["m"], 512))
    return cheapest(call, tile_shapes(call.target, call.dtypes["a"], call.sizes["m"]))


def invariant(call: pt.Call) -> pt.Schedule:
    """Only tiles of whole warpgroups, with one depth, so that the same instructions make every sum."""
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, _tpu.LANES)
    shapes = tile_shapes(call.target, call.dtypes["a"], call.sizes["m"])
    depth = shapes[0].depth
    alike = [s._replace(depth=depth, stages=s.stages * s.depth // depth) for s in shapes if s.warps % 4 == 0]
    return cheapest(call, alike)


def cheapest(call: pt.Call, shapes: Sequence[Shape]) -> pt.Schedule:
    sizes, target, size = call.sizes, call.target, call.dtypes["a"].bytes
    work = Work(row_count(call) // max(sizes["m"], 1), sizes["m"], sizes["n"], max(sizes["k"], 1) * size)
    splits, width = sizes.get("p", 1), target.multiprocessors
    best = min(shapes, key=lambda shape: work.time(shape, splits, width))
    tile = {"m": best.m, "n": best.n, "k": best.depth // size}
    if size == 4 or not target.has_cp_async:
        return pt.Schedule(tile=tile, warps=best.warps, stages=best.stages, persistent=False, group=8)
    waves = work.programs(best) * splits > width and target.has_tma
    paired = work.is_paired(best, splits, width) and target.has_tma
    cluster = {"m": 2} if paired else {}
    schedule = pt.Schedule(tile=tile, warps=best.warps, stages=best.stages, cluster=cluster, persistent=waves, group=8)
    return most_stages(call, schedule)


def reads_once(m: int) -> bool:
    """Whether one program alone reads each tile of the right operand, which then need not stay in L2."""
    return m <= 128


def split_k_reduce(call: pt.Call) -> pt.Schedule:
    rows = 1 if row_count(call) * call.sizes["n"] <= 1024 * 8 * call.target.multiprocessors else 2
    return pt.Schedule(tile={"m": rows, "n": 512}, warps=4, stages=1)


def repays_packing(size: int, reuse: int) -> bool:
    """Whether to copy an operand into aligned rows, given how many times each of its elements is used."""
    return reuse >= 128 and size * reuse >= 1 << 24
