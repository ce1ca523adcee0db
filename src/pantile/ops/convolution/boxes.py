"""The boxes of positions that a convolution's programs take."""

from __future__ import annotations

import math
from collections.abc import Sequence

import pantile as pt
from pantile.ops._rows import cdiv, power_of_two
from pantile.targets import Target

Box = tuple[int, int, int]
Pair = tuple[int, int]

INTERPRETED = 4096
"""Positions in a box when there is no GPU."""

_SKIP, _SIDE = 8, 256  # TMA's longest stride, and the most positions that one side of its box can span


def count_boxes(sizes: Sequence[int], box: Sequence[int]) -> int:
    return math.prod(cdiv(size, side) for size, side in zip(sizes, box, strict=True))


def best_box(sizes: Sequence[int], count: int, stride: Sequence[int] = (1, 1)) -> Box:
    """The box of `count` positions that wastes least on images, rows and columns of these sizes. Wide ones win ties."""
    sides = [1 << bit for bit in range(count.bit_length())]
    boxes = [(count // (p * q), p, q) for q in sides[::-1] for p in sides[::-1] if count % (p * q) == 0]

    def cost(box: Box) -> float:
        copied = all(side == 1 or (step <= _SKIP and side * step <= _SIDE) for side, step in zip(box[1:], stride))
        return count_boxes(sizes, box) * (1 if copied else 1.5)

    return min(boxes, key=cost)


def interpreted_box(sizes: Sequence[int], count: int = INTERPRETED) -> Box:
    b, p, q = sizes
    q = min(max(q, 1), count)
    p = min(max(p, 1), count // q)
    return min(power_of_two(b), count // (p * q)), p, q


def can_use_tma(target: Target, dtype: pt.DType, box: Box, stride: Sequence[int]) -> bool:
    strided = (step for side, step in zip(box[1:], stride, strict=True) if side > 1)
    return target.has_tma and dtype is not pt.float32 and max(strided, default=1) <= _SKIP


def divisor(number: int, most: int) -> int:
    return max(each for each in range(1, max(most, 1) + 1) if number % each == 0)
