"""What constrains the schedules of the convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import pantile as pt
from pantile.ops import _tpu
from pantile.ops._fitting import fastest
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.convolution.boxes import Box, best_box, can_use_tma, divisor, interpreted_box
from pantile.targets import Target

_VECTOR = 8  # bytes of neighbouring groups in a thread


def convolve(call: pt.Call) -> pt.Schedule:
    sizes, target, dtype, stride = call.sizes, call.target, call.dtypes["x"], call.constants["stride"]
    depth = 16 if dtype is pt.float32 else min((64, 32, 16), key=lambda k: cdiv(sizes["c"], k) * (k + 12))
    # Taps read their boxes again, so L2 binds, and the widest tile is best if there are enough to go round.
    width = _tpu.side(sizes["o"], 256, 16)
    tiles = math.prod(sizes[dim] for dim in "bpq") // 128 * cdiv(sizes["o"], width)
    wide = target.has_async_mma and dtype is not pt.float32 and tiles >= target.multiprocessors

    def with_box(count: int) -> pt.Schedule:
        box = best_box([sizes[dim] for dim in "bpq"], count, stride)
        tile = {**dict(zip("bpq", box, strict=True)), "c": depth, **({"o": width} if wide else {})}
        return pt.Schedule(tile=tile, loader=can_use_tma(target, dtype, box, stride), group=1)

    counts = [256 if sizes["r"] * sizes["s"] > 1 and width <= 160 else 128] if wide else [128, 64]
    return fastest(call, map(with_box, counts))


class Walk(NamedTuple):
    """How a program of the weight's gradient goes through the positions: a box at a time, for so many taps."""

    schedule: pt.Schedule | None
    box: Box
    taps: int


def walk(
    target: Target | None, dtype: pt.DType, positions: Sequence[int], stride: Sequence[int], weight: Sequence[int]
) -> Walk:
    """`weight` has the counts of groups, output channels, taps and input channels."""
    if target is None:
        return Walk(None, interpreted_box(positions), 1)
    (groups, _, all_taps, c), count = weight, 16 if dtype is pt.float32 else 64
    if groups > 1 == c:  # depthwise
        abreast = _groups_abreast(groups, dtype)
        box = best_box(positions, 128 * 16 // dtype.bytes // abreast)
        return Walk(pt.Schedule(tile={"g": abreast}, warps=128 // target.warp_size), box, divisor(all_taps, 9))
    box = best_box(positions, count, stride)
    loader = can_use_tma(target, dtype, box, stride)
    width = max(power_of_two(c), 16)  # a narrow tile shares the gradient's box among several taps
    taps = divisor(all_taps, min(256 // width, 9)) if loader and target.has_async_mma and width <= 64 else 1
    tile = {"o": 128} if weight[1] % 128 == 0 and dtype is not pt.float32 and target.has_async_mma else {}
    warps = 4 if tile and width == 128 else None  # which leave registers for the partials' sum to start everywhere
    return Walk(pt.Schedule(tile=tile, warps=warps, loader=loader, persistent=False, group=1), box, taps)


def _groups_abreast(groups: int, dtype: pt.DType) -> int:
    """Groups in a tile: up to a cache line, wasting little."""
    line = 128 // dtype.bytes
    return min((line, line // 2, line // 4), key=lambda size: cdiv(groups, size) * (size + line // 16))


def convolve_depthwise(call: pt.Call) -> pt.Schedule:
    sizes, dtype, (height, width) = call.sizes, call.dtypes["x"], call.constants["patch"].outputs
    groups = _groups_abreast(sizes["g"], dtype)
    patches = sizes["b"], cdiv(sizes["p"], height), cdiv(sizes["q"], width)
    b, p, q = best_box(patches, 128 * _VECTOR // dtype.bytes // groups)
    tile = {"b": b, "p": p * height, "q": q * width, "g": groups}
    return pt.Schedule(tile=tile, warps=128 // call.target.warp_size, stages=1)


def surround(call: pt.Call) -> pt.Schedule:
    channels = power_of_two(call.sizes["d"])
    return pt.Schedule(tile={"b": 1, "h": max(32 // channels, 1), "v": 128, "d": channels}, warps=4, stages=1)
