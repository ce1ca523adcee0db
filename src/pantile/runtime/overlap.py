"""Whether arrays share memory, worked out from addresses and strides alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pantile.runtime.array import Array, window

_MOST_WORK = 1 << 22
_MOST_PAIRS = 256  # that are tested one by one

Reaches = Mapping[int, tuple[int, int]]
"""The `reach` of each argument that is not empty, by its position."""


class Hazard(NamedTuple):
    """Two arguments' ranges of bytes meet when `low < address of written - address of other < high`."""

    written: int
    other: int
    low: int
    high: int


def _hazard(reaches: Reaches, written: int, other: int) -> Hazard:
    return Hazard(written, other, reaches[other][0] - reaches[written][1], reaches[other][1] - reaches[written][0])


class Sweep:
    """The hazards among so many arguments that it is quicker to sort them by address."""

    def __init__(self, reaches: Reaches, written: Sequence[int]) -> None:
        self._reaches, self._written = reaches, set(written)
        self._positions, self._ranges = np.array([*reaches]), np.array([*reaches.values()])
        self._apart: Sequence[int] = ()  # the last addresses at which none met

    def meeting(self, addresses: Sequence[int]) -> list[Hazard]:
        if addresses == self._apart:
            return []
        ranges = np.array(addresses, np.int64)[self._positions, None] + self._ranges
        order = ranges[:, 0].argsort()
        starts, ends = ranges[order].T
        positions, found = self._positions[order], []
        for first in np.flatnonzero(starts[1:] < ends[:-1]):
            one = int(positions[first])
            for other in positions[first + 1 : starts.searchsorted(ends[first])].tolist():
                pairs = ((one, other), (other, one))
                found += [_hazard(self._reaches, *pair) for pair in pairs if pair[0] in self._written]
        if not found:
            self._apart = addresses
        return sorted(found)


def hazards(reaches: Reaches, written: Sequence[int]) -> tuple[Hazard, ...] | Sweep:
    """Each way in which a written argument could share memory with another."""
    if len(reaches) * len(written) > _MOST_PAIRS:
        return Sweep(reaches, written)
    return tuple(_hazard(reaches, i, j) for i in written for j in reaches if i in reaches and i != j)


def reach(array: Array) -> tuple[int, int]:
    """The range of bytes that a non-empty array lies in, from its memory's address."""
    moves = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low = array.offset + sum(move for move in moves if move < 0)
    high = array.offset + sum(move for move in moves if move > 0) + 1
    return low * array.dtype.bytes, high * array.dtype.bytes


def overlaps_itself(array: Array) -> bool:
    """Whether two positions are one element. A large array with tangled strides is taken to overlap."""
    if array.is_contiguous:
        return False
    axes = sorted((abs(stride), size) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1)
    covered = 0
    for stride, size in axes:
        if stride <= covered:
            break
        covered += stride * (size - 1)
    else:
        return False
    if axes[0][0] == 0 or array.size > _MOST_WORK:
        return True
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < array.size


def overlap(first: Array, first_address: int, second: Array, second_address: int) -> bool:
    """Whether they have a byte in common. Interleaved arrays do not. Neither is read, so they may be on a GPU."""
    try:
        views = window(first_address, first, None), window(second_address, second, None)
        return bool(np.shares_memory(*views, max_work=_MOST_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # NumPy gave up
        return True
