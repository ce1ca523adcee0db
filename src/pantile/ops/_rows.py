"""What operators over rows share: viewing tensors as `... m n`, and what a program can hold of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import pantile as pt
from pantile.ops import _tpu
from pantile.runtime import host
from pantile.runtime.array import padded
from pantile.runtime.host import Array, Specs

WHOLE = 32768
"""The most float32 values that a program keeps: half of a multiprocessor's registers."""

LONGEST = WHOLE // 2
"""The longest rows that one block holds. Longer ones would leave a multiprocessor one program, and so nothing to load
while that computes."""

_SHARD = 4 * WHOLE  # bytes

ABREAST = 16
"""Rows to a program when neighbouring rows, not a row's elements, are next to each other in memory."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return 1 << max(size - 1, 0).bit_length()


def multiprocessors() -> int:
    """How many programs it takes to fill the machine. The interpreter runs one at a time."""
    target = host.target()
    return target.multiprocessors if target else 1


def largest_cluster() -> int:
    target = host.target()
    return target.largest_cluster if target else 1


def allocate(specs: Specs) -> list[Any]:
    return [None if spec is None else host.empty(spec.shape, spec.dtype) for spec in specs]


def allocate_outputs(shapes: Callable[..., Any], *inputs: Array | None, **options: Any) -> list[Any]:
    """Those that an operator's `shapes` function promises."""
    return allocate(shapes(*(x and x.spec() for x in inputs), **options)[0])


def by_columns(strides: Sequence[int]) -> bool:
    """Whether a `... m n` tensor is contiguous along m rather than n."""
    return strides[-2] == 1 and strides[-1] > 1


def has_aligned_rows(x: Array) -> bool:
    """Whether TMA can load it."""
    steps = [stride * x.dtype.bytes for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1]
    return x.aligned and x.strides[-1] == 1 and all(step > 0 and step % 16 == 0 for step in steps)


def with_aligned_rows(x: Array, dtype: pt.DType | None = None) -> Array:
    """A copy, if it takes one, costs little beside GEMMs, and keeps them on their fastest path."""
    usable = _tpu.on_tpu() or has_aligned_rows(x)
    return x if usable and dtype in (None, x.dtype) else host.copy(x, padded(x.shape, dtype or x.dtype))


def with_padded_rows(x: Array) -> Array:
    """x, or a `padded` copy of it if its last axis cannot be read in whole vectors."""
    regular = has_aligned_rows(x[..., 0, None] if x.shape[-1] == 1 else x)  # a lone column's stride does not count
    return x if regular or host.target() is None else host.copy(x, padded(x.shape, x.dtype))


def fits_whole(x: Array, limit: int) -> bool:
    return x.shape[-1] * (ABREAST if by_columns(x.strides) else 1) <= limit


def fits_cluster(*arrays: Array, dtype: pt.DType | None = None) -> bool:
    """Whether a cluster can hold one row of each, in `dtype` or else its own, and has vectors to move them in."""
    is_plain = all(x.aligned and x.strides[-1] in (0, 1) for x in arrays)
    size = sum(x.shape[-1] * (dtype or x.dtype).bytes for x in arrays)
    return largest_cluster() > 1 and is_plain and size <= _SHARD * largest_cluster()


def merge_leading(arrays: Sequence[Array], keep: int) -> list[Array]:
    """Merges all axes but the last `keep`, which may differ between the arrays, into as few as their strides allow."""
    rank = arrays[0].ndim - keep
    if any(array.size == 0 for array in arrays):
        return [array.reshape(math.prod(array.shape[:rank]), *array.shape[rank:]) for array in arrays]
    leading = host.collapse(*(array[(..., *[0] * keep)] for array in arrays))[0].shape
    return [array.reshape(*leading, *array.shape[rank:]) for array in arrays]


def as_rows(*arrays: Array | None) -> list[Any]:
    """`... m n` views of arrays that agree in all but their last size. None stays None.

    Of the axes that cannot be merged, m is the one along which the first array is contiguous, or else the longest.
    """
    merged = merge_leading([array for array in arrays if array is not None], 1)
    first = merged[0]
    m = max(range(first.ndim - 1), key=lambda axis: (first.strides[axis] == 1, first.shape[axis], axis))
    views = (array.movedim(m, -2) for array in merged)
    return [None if array is None else next(views) for array in arrays]


def whole_rows(call: pt.Call) -> pt.Schedule:
    """For programs that hold whole rows. In one block, one that nearly fills a power of two is spread best as that."""
    n = call.sizes["n"]
    if _tpu.is_tpu(call.target) or n > LONGEST or 8 * n <= 6 * power_of_two(n):
        return _tpu.rows(call, whole=True)
    return pt.Schedule(tile={"n": power_of_two(n)})
