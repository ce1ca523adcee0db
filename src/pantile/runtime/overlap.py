"""Whether arrays share memory, worked out from addresses and strides alone."""

from __future__ import annotations

import numpy as np

from pantile.runtime.array import Array, window

_MOST_WORK = 1 << 22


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
