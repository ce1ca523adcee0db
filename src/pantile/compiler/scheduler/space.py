"""The schedules among which the scheduler chooses, as arrays with one entry for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from pantile.compiler.scheduler.sizes import Numbers, Size, count
from pantile.compiler.scheduler.work import Work
from pantile.ir import limits
from pantile.ir.schedule import Schedule
from pantile.targets import Feature, Target

Integers = NDArray[np.int64]

LARGEST = 1 << 16
"""Elements in a tile, unless the kernel's own sizes ask for more."""

_MOST_TILINGS = 1500
_UNEVEN_SIDES = (48, 96, 160, 192, 224)  # of a wgmma's result, which fit some sizes to the chip in fewer waves


@dataclass(frozen=True)
class Space:
    """`tiles` has the free tiles and the given ones. All or none of them `emulate` float32 dots."""

    tiles: Mapping[str, Integers]
    warps: Integers
    stages: Integers
    emulate: bool = False

    def __len__(self) -> int:
        return len(self.warps)

    def __getitem__(self, chosen: Numbers) -> Space:
        tiles = {name: each[chosen] for name, each in self.tiles.items()}
        return Space(tiles, self.warps[chosen], self.stages[chosen], self.emulate)

    @staticmethod
    def of(schedules: Sequence[Schedule], work: Work) -> Space:
        names = work.probe.tiles.items()
        tiles = {name: np.array([each.tile.get(name, size) for each in schedules]) for name, size in names}
        return Space(tiles, np.array([x.warps or 4 for x in schedules]), np.array([x.stages or 1 for x in schedules]))


def largest(work: Work, tiles: Mapping[str, Numbers]) -> Numbers:
    return reduce(np.maximum, (count(shape, tiles) for shape in work.shapes))


def candidates(
    work: Work, given: Schedule, reach: Mapping[str, int], grains: Mapping[str, int], target: Target
) -> Space:
    """Every combination worth a look. No tile of a dimension is longer than its `reach`, or off its grain."""
    options = {name: _sides(work, name, reach[name], grains.get(name, 1), target) for name in work.free}
    least = {**work.probe.tiles, **{name: sides[0] for name, sides in options.items()}}
    most = max(LARGEST, largest(work, least))
    space = Space({name: np.array([size]) for name, size in least.items()}, np.array([0]), np.array([0]))
    for name in reversed(work.free):
        sides = options[name]
        while len(space) * len(sides) > 4 * _MOST_TILINGS and len(sides) > 2:  # the slowest axes matter least
            sides = sides[::2]
        space, values = _crossed(space, sides)
        space = Space({**space.tiles, name: values}, space.warps, space.stages)
        space = space[np.broadcast_to(largest(work, space.tiles) <= most, len(space))]
    space, warps = _crossed(space, [given.warps] if given.warps else _warps(work, target))
    space = Space(space.tiles, warps, space.stages)
    each = largest(work, space.tiles) / (warps * target.warp_size)
    useful = (each <= max(256, each.min())) & (each >= min(2, each.max() / 4))
    space, stages = _crossed(space[useful], [given.stages] if given.stages else _stages(work, target))
    return Space(space.tiles, space.warps, stages, bool(given.emulate) and target.has(Feature.FLOAT32_EMULATION))


def _crossed(space: Space, values: Sequence[int]) -> tuple[Space, Integers]:
    return space[np.repeat(np.arange(len(space)), len(values))], np.tile(values, len(space))


def furthest(work: Work, name: str) -> int:
    """A reach past which a tile has no more sides, so that longer calls share their candidates."""
    return 512 if any(Size(1, (name,)) in (dot.m, dot.n, dot.k) for dot in work.dots) else LARGEST


def _sides(work: Work, name: str, reach: int, grain: int, target: Target) -> list[int]:
    own = Size(1, (name,))
    outer = [dot for dot in work.dots if own in (dot.m, dot.n)]
    inner = [dot for dot in work.dots if own == dot.k]
    sides = {grain << bit for bit in range(17)}
    low, high = 1, reach
    if outer:
        low, high = 8, min(max(reach, 64), 256)
        if target.has_async_mma and not any(dot.exact for dot in outer):
            sides |= {side for side in _UNEVEN_SIDES if side % grain == 0}
    if inner:
        size = inner[0].dtypes[0].bytes
        low, high = max(32 // size, 16), min(max(reach, 64), 256 if outer else 512 // size)
    return sorted(side for side in sides if low <= side <= high) or [min(side for side in sides if side >= low)]


def _warps(work: Work, target: Target) -> list[int]:
    most = limits.THREADS // target.warp_size
    if work.dots:
        return [2, 4, 8, 12, 16] if target.has_async_mma else [1, 2, 4, 8, 16]
    return [1 << bit for bit in range(most.bit_length())]


def _stages(work: Work, target: Target) -> list[int]:
    if not any(
        region.pipelined and any(x.kind == "load" and x.shape for x in region.accesses) for region in work.regions
    ):
        return [1]
    if not target.has_cp_async:
        return [1, 2]
    return [1, 2, 3, 4, 5, 6, 8] if work.dots else [1, 2, 4]
