"""The candidates for a kernel whose one loop only feeds an asynchronous MMA, and whose epilogue is light.

There are few enough to price every tile under every cluster and split at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import product

import numpy as np

from pantile.compiler.scheduler import gemm_cost
from pantile.compiler.scheduler.cost import Estimate, Setting, Split
from pantile.compiler.scheduler.demand import Demand
from pantile.compiler.scheduler.gemm_cost import Blocks, Problem
from pantile.compiler.scheduler.rates import CLOCK
from pantile.compiler.scheduler.sizes import Numbers, Size
from pantile.compiler.scheduler.space import Space
from pantile.compiler.scheduler.splits import Splitter
from pantile.compiler.scheduler.switches import Field
from pantile.compiler.scheduler.work import Work
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target

_WIDTHS = (8, 16, 32, *range(48, 257, 16))  # of the MMA, which takes the operands swapped unless that has 64 rows
_MOST_SUMS = 160 * 256
_SMALL = 160  # rows of both operands, up to which a step is twice as deep
_STAGING = 32 << 10
_LEAST_COLUMNS, _LEAST_DEPTH = (
    512,
    {2: 512, 4: 64},
)  # by an element's bytes. Smaller calls are left to the general model
_SHORTEST_PART, _MOST_PARTS = 512, 16  # bytes along k
_LIGHT = 8  # instructions for each element of the result
_RARE = 0.01  # charged for each unusual choice, so that like calls share a compile

# Blocks of a cluster down and across, and the parts of a split. 0 is as many as fill the chip, with a second launch.
_WAYS = np.array(
    [(1, 1, 1), (2, 1, 1), (1, 2, 1), (4, 1, 1), (1, 4, 1), *((1, 1, x) for x in (2, 3, 4, 8, 0)), (2, 1, 0)]
)


def suits(work: Work, given: Schedule, grains: Mapping[str, int], target: Target) -> bool:
    if not (target.has_async_mma and target.has(Feature.CLUSTERS)) or given != Schedule():
        return False
    if len(work.regions) != 2 or len(work.dots) != 1 or len(work.grid_tiles) < 2 or len(work.free) != 3:
        return False
    (outside, inside), (dot,) = work.regions, work.dots
    names = (*work.grid_tiles[-2:], inside.loops[0].attrs.get("dim"))
    if (dot.m, dot.n, dot.k) != tuple(Size(1, (str(name),)) for name in names) or set(names) != set(work.free):
        return False
    size, origin = dot.dtypes[0].bytes, work.origins[inside.loops[0].operands[0]]
    is_read = size == 2 or (size == 4 and not dot.exact and not all(dot.crosswise))
    loads = [x for x in inside.accesses if x.staged and x.boxed and not x.gathered]
    is_bare = len(loads) == len(inside.accesses) == 2 and not (dot.used or any(dot.computed) or inside.exchanges)
    is_even = not (origin.axes or origin.loads or any(axis.extra for axis in work.probe.grid) or work.probe.has_lists)
    results = [x.kind for x in outside.accesses if len(x.shape) > 1]
    is_light = results == ["store"] and not outside.exchanges and outside.vector[dot.m, dot.n] <= _LIGHT
    is_free = all(grains.get(name, 1) == 1 for name in work.free)
    return bool(inside.pipelined and is_read and is_bare and is_even and is_light and is_free)


class Gemms:
    given = Schedule(lockstep=True)

    def __init__(self, work: Work, splitter: Splitter, target: Target) -> None:
        self._work, self._splitter, self._target = work, splitter, target
        (self._dot,), (self._loop,) = work.dots, work.regions[1].loops
        self._names = [size.tiles[0] for size in (self._dot.m, self._dot.n, self._dot.k)]
        self._size = self._dot.dtypes[0].bytes

        self.steady = self._names[1], self._names[0 if self._dot.crosswise[0] else 2]
        """The dimensions that are likely a weight's, and not a count of tokens."""

    @cached_property
    def demand(self) -> Demand:
        *sides, warps, stages = np.array([*self._candidates()]).T
        tiles = {name: np.full(len(warps), size) for name, size in self._work.probe.tiles.items()}
        space = Space(tiles | dict(zip(self._names, sides, strict=True)), warps, stages)
        return Demand(self._work, space, self.given, False, self._target)

    def _candidates(self) -> Iterator[tuple[int, ...]]:
        """The stages fill shared memory, or leave room for the result, or for the next kernel's block."""
        tiles = {*product(_WIDTHS, (64, 128, 192, 256)), *product((64, 128, 192, 256), (32, 96, 160, 224))}
        held = [each and self._size != 2 for each in self._dot.crosswise]  # in registers, and so on the left
        for m, n in sorted(tiles):
            height = n if m % 64 or held[1] else m
            if (
                m * n > (192 * 192 if height == 192 or any(held) else _MOST_SUMS)
                or height % 64
                or (n == 192 and m < 64)
            ):
                continue
            if self._dot.crosswise[0] and m % (64 if held[0] else 32):
                continue
            depth, room = 256 if m + n <= _SMALL else 128, self._target.shared_bytes - 1024
            warps = 12 if height == 192 else 4 if height == 64 or m * n <= 128 * 64 else 8
            rooms = {room, room - min(m * n * self._size, _STAGING), room // 2 - 8192 if m + n <= 112 else room}
            for stages in sorted({min(each // ((m + n) * depth), 8) for each in rooms}):
                yield m, n, depth // self._size, warps, stages

    def problem(self, sizes: Mapping[str, int]) -> Problem | None:
        *batch, m, n = (sizes[axis.dim] for axis in self._work.probe.grid)
        k = sizes.get(self._names[2], 0)
        if n < _LEAST_COLUMNS or k < _LEAST_DEPTH[self._size] or any(each != 1 for each in batch) or not m:
            return None
        (result,) = (x for x in self._work.regions[0].accesses if len(x.shape) > 1)
        return Problem(m, n, k, self._size, result.bytes, *self._dot.crosswise)

    def fields(self, whole: Problem) -> tuple[list[Field], Numbers]:
        """One for each way, and their scores."""
        demand, chips, dim = self.demand, self._target.multiprocessors, self._names[2]
        space, how, (down, across, parts) = demand.space, self._splitter.possible.get(dim), _WAYS.T[..., None]
        m, n, k = (space.tiles[name] for name in self._names)
        each = Blocks(m, n, k, space.warps // 4, space.stages, down, across, parts, parts == 0)
        filling = np.clip(chips // gemm_cost.tiles(whole, each), 2, _MOST_PARTS)
        each = each._replace(parts=np.where(each.launched, filling, parts))
        found = gemm_cost.price(whole, each, chips, self._target.shared_bytes)

        is_split, is_wide = each.parts > 1, (down > 2) | (across > 2)
        may_split = how is not None and (each.launched | how.in_cluster)
        is_open = np.where(is_split, may_split & (whole.k * whole.size >= _SHORTEST_PART * each.parts), True)
        is_open = is_open & ((found.waves == 1) | ~(is_split | is_wide)) & ((down - 1) * each.m < whole.m)
        rare = (each.m % 32 > 0) * (each.m > 16) + 1 * (each.n % 64 > 0) + is_wide + (parts == 3)
        scores = np.where(is_open & (demand.resident > 0), found.cycles * (1 + _RARE * rare) / CLOCK, np.inf)
        last, shape = len(self._work.probe.grid) - 1, scores.shape
        limits = {name: np.broadcast_to(cycles / CLOCK, shape) for name, cycles in found.limits.items()}
        fields = []
        for i, (tall, wide, count) in enumerate(_WAYS.tolist()):
            split = (
                Split(dim, (self._loop,), each.parts[i], 0, count > 1, 1) if count != 1 else Split(parts=each.parts[i])
            )
            paired = np.full(shape[1], tall * wide > 1)
            setting = Setting([], found.blocks[i], found.waves[i] > 1, paired, last - (wide == 1), tall * wide)
            estimate = Estimate(found.cycles[i] / CLOCK, {name: times[i] for name, times in limits.items()})
            fields.append(Field(split, setting, estimate))
        return fields, scores * np.maximum(demand.pressure, 1) ** 8
