"""Layouts for tiles that no matrix instruction constrains."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import dropwhile

import numpy as np

from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op
from pantile.ir.layout import Factor, Layout, registers, threads
from pantile.ir.program import ALIGNMENT, Stride, TensorParam


def spread(shape: Sequence[int], count: int, warp: int, inner: int = -1, vector: int = 1, widest: int = 0) -> Layout:
    """Gives each of `count` threads up to `vector` neighbours along `inner`, and neighbouring threads the next ones.

    At most `widest` threads lie along `inner`. A shorter vector is taken where that keeps more threads busy.
    """
    if not shape:
        return Layout(())
    inner %= len(shape)
    order = [inner, *(axis for axis in reversed(range(len(shape))) if axis != inner)]
    best: Layout | None = None
    while vector:
        run = math.gcd(vector, shape[inner])
        axes: list[list[Factor]] = [[] for _ in shape]
        used, held = 1, run
        for axis in order:
            size = shape[axis] // run if axis == inner else shape[axis]
            across = math.gcd(size, count // used, widest if axis == inner else 0)
            if used * across % warp:
                across &= -across  # lanes are split in powers of two only
            axes[axis] = [threads(across, used), registers(size // across, held)]
            used, held = used * across, held * size // across
        axes[inner].insert(0, registers(run, 1))
        layout = Layout.of(*axes)
        if best is None or layout.count < best.count:
            best = layout
        vector //= 2
    assert best is not None
    return best


def contiguous_axis(op: Op, tensor: TensorParam) -> int | None:
    """The axis of a memory op's tile along which elements are neighbours in memory."""
    spans = zip(op.attrs["index"], tensor.strides, strict=True)
    axes = [index.axis for index, stride in spans if (index.kind, index.step, stride) == ("span", 1, Stride.UNIT)]
    return max(axes, key=lambda axis: accessed(op).shape[axis], default=None)


def is_aligned(tensor: TensorParam) -> bool:
    """Whether every row of the tensor starts on a 16-byte boundary."""
    return tensor.aligned and Stride.ANY not in tensor.strides and tensor.strides.count(Stride.UNIT) == 1


def coalesced(op: Op, tensor: TensorParam, count: int, warp: int) -> Layout:
    """The layout in which a memory op moves the fewest sectors, in the widest accesses."""
    inner = contiguous_axis(op, tensor)
    wide = inner is not None and is_aligned(tensor) and op.name != "atomic"
    vector = ALIGNMENT // tensor.dtype.bytes if wide else 1
    shape, axis = accessed(op).shape, -1 if inner is None else inner
    # Warps take different rows where there are enough, so that reducing a row needs no barrier.
    widest = count // math.gcd(math.prod(shape) // shape[axis], count // warp) if shape else 0
    return spread(shape, count, warp, axis, vector, widest)


def warp_reach(layout: Layout, axis: int, warp: int) -> int:
    """How many neighbouring elements along `axis` one warp holds."""
    reach = 1
    for factor in layout.axes[axis]:
        if factor.over_threads and factor.size * factor.stride > warp:
            return reach * max(warp // factor.stride, 1)
        reach *= factor.size
    return reach


def access_reach(layout: Layout, axis: int, warp: int) -> int:
    """How many neighbouring elements along `axis` a warp covers with one run from each lane."""
    reach = layout.run(axis)
    for factor in dropwhile(lambda factor: not factor.over_threads, split_threads(layout.axes[axis], warp)):
        if not factor.over_threads or factor.stride >= warp:
            break
        reach *= factor.size
    return reach


def free_conversion(source: Layout, target: Layout, count: int) -> list[int] | None:
    """The source register for each target register, if no element has to change threads."""
    if source == target:
        return list(range(source.count))
    return source.registers_at(target.offsets) if np.array_equal(source.origins(count), target.origins(count)) else None


def split_threads(factors: Sequence[Factor], at: int) -> list[Factor]:
    """The factors, with any that spans thread index `at` cut in two there."""
    result = []
    for factor in factors:
        if factor.over_threads and factor.stride < at < factor.stride * factor.size and at % factor.stride == 0:
            low = at // factor.stride
            if factor.size % low == 0:
                result += [threads(low, factor.stride), threads(factor.size // low, at)]
                continue
        result.append(factor)
    return result
