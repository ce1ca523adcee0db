"""Schedules of the convolutions, and the boxes of positions that their programs take."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import pantile as pt
from pantile.ops._fitting import most_stages
from pantile.ops._rows import cdiv, power_of_two, row_count
from pantile.ops.gemm.schedules import Shape
from pantile.targets import Target

Box = tuple[int, int, int]
Pair = tuple[int, int]


WGMMA = (
    Shape(128, 256, 8, 4, 1.0),
    Shape(256, 160, 8, 4, 1.0),
    Shape(256, 128, 8, 4, 0.98),
    Shape(128, 192, 8, 5, 0.96),
    Shape(128, 160, 8, 6, 0.92),
    Shape(128, 128, 8, 6, 0.88),
    Shape(256, 96, 8, 4, 0.8),
    Shape(256, 64, 8, 4, 0.6),
    Shape(64, 128, 4, 8, 0.6),
    Shape(128, 64, 4, 8, 0.55),
    Shape(64, 64, 4, 8, 0.42),
    Shape(256, 32, 8, 5, 0.32),
    Shape(256, 16, 8, 6, 0.17),
)
"""Stages are for TMA, with steps 64 deep."""
WARP_MMA = (Shape(128, 128, 8, 8, 1.0), Shape(128, 64, 4, 8, 0.8), Shape(64, 64, 4, 8, 0.6), Shape(128, 32, 4, 8, 0.5))
"""For chips whose warps multiply alone. These speeds are estimates, not timings."""

SCALAR = (Shape(128, 128, 8, 8, 1.0), Shape(128, 64, 8, 8, 0.85), Shape(64, 64, 8, 8, 0.65), Shape(128, 16, 4, 8, 0.35))

INTERPRETED = 4096
"""Positions in a box when there is no GPU."""

_SKIP, _SIDE = 8, 256  # TMA's longest stride, and the most positions that one side of its box can span
_COPYING = 104  # multiply-adds that take as long as one element's copy from L2, when every program copies


def _boxes(sizes: Sequence[int], box: Sequence[int]) -> int:
    return math.prod(cdiv(size, side) for size, side in zip(sizes, box, strict=True))


def best_box(sizes: Sequence[int], count: int, stride: Sequence[int] = (1, 1)) -> Box:
    """The box of `count` positions that wastes least on images, rows and columns of these sizes. Wide ones win ties."""
    sides = [1 << bit for bit in range(count.bit_length())]
    boxes = [(count // (p * q), p, q) for q in sides[::-1] for p in sides[::-1] if count % (p * q) == 0]

    def cost(box: Box) -> float:
        copied = all(side == 1 or (step <= _SKIP and side * step <= _SIDE) for side, step in zip(box[1:], stride))
        return _boxes(sizes, box) * (1 if copied else 1.5)

    return min(boxes, key=cost)


def interpreted_box(sizes: Sequence[int], count: int = INTERPRETED) -> Box:
    b, p, q = sizes
    q = min(max(q, 1), count)
    p = min(max(p, 1), count // q)
    return min(power_of_two(b), count // (p * q)), p, q


def _shapes(target: Target, dtype: pt.DType) -> Sequence[Shape]:
    return SCALAR if dtype is pt.float32 else WGMMA if target.has_async_mma else WARP_MMA


def _can_use_tma(target: Target, dtype: pt.DType, box: Box, stride: Sequence[int]) -> bool:
    strided = (step for side, step in zip(box[1:], stride, strict=True) if side > 1)
    return target.has_tma and dtype is not pt.float32 and max(strided, default=1) <= _SKIP


def _stages(target: Target, dtype: pt.DType, shape: Shape, step: int) -> int:
    """The most that are wanted, for steps of so many elements."""
    if dtype is pt.float32 or not target.has_cp_async:
        return 2
    return min(shape.stages * 64 * (shape.m + shape.n) // step, 8) if target.has_tma else 3


def convolve(call: pt.Call) -> pt.Schedule:
    sizes, target, dtype, stride = call.sizes, call.target, call.dtypes["x"], call.constants["stride"]
    groups, positions = row_count(call), (sizes["b"], sizes["p"], sizes["q"])
    rereads = sizes["r"] * sizes["s"] > 1 and _shapes(target, dtype) is WGMMA  # so L2's rate can bind

    def programs(shape: Shape) -> int:
        return groups * _boxes(positions, best_box(positions, shape.m, stride)) * cdiv(sizes["o"], shape.n)

    def cost(shape: Shape) -> float:
        mma = cdiv(programs(shape), target.multiprocessors) * shape.m * shape.n / shape.speed
        copies = programs(shape) * (shape.m + shape.n) * _COPYING / target.multiprocessors
        return max(mma, copies) if rereads else mma

    shape = min(_shapes(target, dtype), key=cost)
    box = best_box(positions, shape.m, stride)
    depth = 16 if dtype is pt.float32 else min((64, 32, 16), key=lambda k: cdiv(sizes["c"], k) * (k + 12))
    loader = _can_use_tma(target, dtype, box, stride)
    schedule = pt.Schedule(
        tile={**dict(zip("bpq", box, strict=True)), "o": shape.n, "c": depth},
        warps=shape.warps,
        stages=_stages(target, dtype, shape, (shape.m + shape.n) * depth),
        loader=loader,
        persistent=loader and programs(shape) > target.multiprocessors,
        group=1,
    )
    return most_stages(call, schedule, least=2)


class Split(NamedTuple):
    """How the weight's gradient is split: each of `splits` programs sums some boxes, for `taps` taps."""

    schedule: Callable[[pt.Call], pt.Schedule] | pt.Schedule | None
    box: Box
    taps: int
    splits: int


GRADIENT = (
    Shape(128, 256, 8, 4, 1.0),
    Shape(256, 128, 8, 4, 0.98),
    Shape(128, 192, 8, 5, 0.96),
    Shape(192, 160, 12, 5, 0.96),
    Shape(128, 128, 8, 7, 0.85),
    Shape(128, 64, 8, 9, 0.6),
    Shape(64, 128, 4, 8, 0.6),
    Shape(64, 64, 4, 14, 0.45),
    Shape(64, 32, 4, 18, 0.25),
    Shape(64, 16, 4, 22, 0.13),
)
"""Tiles of output by input channels, for wgmma."""

_LEAST_STEPS = 8  # in a split
_SUMMING = 6  # what storing and summing a partial tile costs, in steps


def _divisor(number: int, most: int) -> int:
    return max(each for each in range(1, max(most, 1) + 1) if number % each == 0)


def correlate(
    target: Target | None, dtype: pt.DType, positions: Sequence[int], stride: Sequence[int], weight: Sequence[int]
) -> Split:
    """`weight` has the counts of groups, output channels, taps and input channels."""
    if target is None:
        return Split(None, interpreted_box(positions), 1, 1)
    (groups, o, all_taps, c), count = weight, 16 if dtype is pt.float32 else 64
    box = best_box(positions, count, stride)
    loader, steps = _can_use_tma(target, dtype, box, stride), _boxes(positions, box)
    choices = []
    for shape in GRADIENT if _shapes(target, dtype) is WGMMA else _shapes(target, dtype):
        narrow = loader and shape.n <= 64 and target.has_async_mma
        taps = _divisor(all_taps, min(256 // shape.n, 9)) if narrow else 1
        tiles = groups * cdiv(o, shape.m) * cdiv(c, shape.n) * all_taps // taps
        splits = max(min(target.multiprocessors // tiles, steps // _LEAST_STEPS), 1)
        tile, stages = {"o": shape.m, "c": shape.n}, _stages(target, dtype, shape, (shape.m + taps * shape.n) * count)
        schedule = pt.Schedule(tile=tile, warps=shape.warps, stages=stages, loader=loader, persistent=False, group=1)
        length = cdiv(steps, splits) / shape.speed + _SUMMING
        cost = cdiv(tiles * splits, target.multiprocessors) * shape.m * shape.n * taps * length
        choices.append((cost, Split(partial(most_stages, schedule=schedule, least=2), box, taps, splits)))
    return min(choices, key=lambda choice: choice[0])[1]


def correlate_nans(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"o": 64, "c": 64}, warps=256 // call.target.warp_size, stages=1, loader=False)


def _groups_abreast(groups: int, dtype: pt.DType) -> int:
    """Groups in a tile: up to a cache line, wasting little."""
    line = 128 // dtype.bytes
    return min((line, line // 2, line // 4), key=lambda size: cdiv(groups, size) * (size + line // 16))


class Patch(NamedTuple):
    """A thread's outputs in a depthwise convolution, and the taps that it takes at once. Pairs are rows by columns.

    `whole` says that these are all the taps, of one input channel, so that the kernel needs no loop.
    """

    outputs: Pair
    taps: Pair
    stride: Pair
    dilation: Pair
    whole: bool

    def inputs(self) -> list[tuple[Pair, list[tuple[Pair, Pair]]]]:
        """Each input's place from the corner, with the outputs and taps that meet there."""
        found = defaultdict(list)
        for i, j, r, s in product(*map(range, (*self.outputs, *self.taps))):
            place = i * self.stride[0] + r * self.dilation[0], j * self.stride[1] + s * self.dilation[1]
            found[place].append(((i, j), (r, s)))
        return sorted(found.items())


_WHOLE = ((4, 4), (2, 4), (2, 2))
_IN_A_LOOP = ((1, 8), (1, 4), (1, 2))
_MOST_INPUTS = 45  # that a thread loads at once
_VECTOR = 8  # bytes of neighbouring groups in a thread


def patch(
    target: Target | None, positions: Sequence[int], weight: Sequence[int], stride: Pair, dilation: Pair
) -> Patch:
    """The largest whose inputs are few enough. `weight` has the counts of rows, columns and input channels."""
    rows, columns, channels = weight
    whole = rows * columns <= 9 and channels == 1
    taps = (rows, columns) if whole else (1, _divisor(columns, 7))
    for height, width in () if target is None else _WHOLE if whole else _IN_A_LOOP:
        outputs = min(height, power_of_two(positions[0])), min(width, power_of_two(positions[1]))
        chosen = Patch(outputs, taps, stride, dilation, whole)
        if len(chosen.inputs()) <= (_MOST_INPUTS if whole else _MOST_INPUTS // 3):
            return chosen
    return Patch((1, 1), taps, stride, dilation, whole)


def convolve_depthwise(call: pt.Call) -> pt.Schedule:
    sizes, dtype, (height, width) = call.sizes, call.dtypes["x"], call.constants["patch"].outputs
    groups = _groups_abreast(sizes["g"], dtype)
    patches = sizes["b"], cdiv(sizes["p"], height), cdiv(sizes["q"], width)
    b, p, q = best_box(patches, 128 * _VECTOR // dtype.bytes // groups)
    tile = {"b": b, "p": p * height, "q": q * width, "g": groups}
    return pt.Schedule(tile=tile, warps=128 // call.target.warp_size, stages=1)


def correlate_depthwise(
    target: Target | None, dtype: pt.DType, positions: Sequence[int], weight: Sequence[int]
) -> Split:
    if target is None:
        return Split(None, interpreted_box(positions), 1, 1)
    groups, o, all_taps, c = weight
    abreast, taps = _groups_abreast(groups, dtype), _divisor(all_taps, 9)
    box = best_box(positions, 128 * 16 // dtype.bytes // abreast)
    tiles = cdiv(groups, abreast) * o * c * all_taps // taps
    splits = max(min(3 * target.multiprocessors // tiles, _boxes(positions, box) // _LEAST_STEPS), 1)
    return Split(pt.Schedule(tile={"g": abreast}, warps=128 // target.warp_size, stages=1), box, taps, splits)


def surround(call: pt.Call) -> pt.Schedule:
    channels = power_of_two(call.sizes["d"])
    return pt.Schedule(tile={"b": 1, "h": max(32 // channels, 1), "v": 128, "d": channels}, warps=4, stages=1)
