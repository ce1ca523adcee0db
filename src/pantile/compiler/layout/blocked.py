"""Blocked layouts, for tiles that no matrix instruction constrains, and what layouts have in common."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, dropwhile

import numpy as np

from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op
from pantile.ir.layout import Factor, Layout, registers, threads
from pantile.ir.program import ALIGNMENT, Stride, TensorParam


def blocked(shape: Sequence[int], count: int, warp: int, inner: int = -1, vector: int = 1, widest: int = 0) -> Layout:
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
    shape = op.attrs["ring"].tile.shape if op.name == "async_copy" else accessed(op).shape
    return max(axes, key=shape.__getitem__, default=None)


def gathers_along(op: Op, axis: int) -> bool:
    indices = zip(op.attrs["index"], op.operands, strict=False)
    return any(index.kind == "gather" and x.shape and x.shape[axis] > 1 for index, x in indices)


def is_aligned(tensor: TensorParam) -> bool:
    """Whether every row of the tensor starts on a 16-byte boundary."""
    return tensor.aligned and Stride.ANY not in tensor.strides and tensor.strides.count(Stride.UNIT) == 1


def longest_vector(op: Op, tensor: TensorParam) -> int:
    """The most elements that an access can move at once, by how its tensor's rows are aligned, or were peeled."""
    is_peeled = op.attrs.get("peeled", "rim") != "rim" and tensor.aligned and tensor.strides.count(Stride.UNIT) == 1
    return max((ALIGNMENT if is_peeled or is_aligned(tensor) else tensor.grain) // tensor.dtype.bytes, 1)


def coalesced(op: Op, tensor: TensorParam, count: int, warp: int, most: int = ALIGNMENT) -> Layout:
    """The layout in which a memory op moves the fewest sectors, in the widest accesses of up to `most` elements."""
    inner = contiguous_axis(op, tensor)
    vector = op.attrs.get("vector", 1) if op.name == "atomic" else ALIGNMENT // tensor.dtype.bytes
    if "tap" in op.attrs:  # a thread's run then spans whole vectors
        along_rows = op.attrs["index"][op.attrs["tap"]]
        inner, vector = along_rows.axis, vector // math.gcd(vector, along_rows.step)
    vector = min(vector, most, longest_vector(op, tensor)) if inner is not None else 1
    shape, axis = accessed(op).shape, -1 if inner is None else inner
    # Warps take different rows where there are enough, so that reducing a row needs no barrier.
    widest = count // math.gcd(math.prod(shape) // shape[axis], count // warp) if shape else 0
    return blocked(shape, count, warp, axis, vector, widest)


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
    return registers_within(source, target, [0] * len(source.axes), count)


def registers_within(whole: Layout, part: Layout, start: Sequence[int], count: int) -> list[int] | None:
    """The registers of `whole` that hold `part`, placed at `start`, if each of `count` threads has its own already."""
    same = np.array_equal(whole.origins(count), part.origins(count))
    return whole.registers_at(part.offsets + np.array(start, np.int64)) if same else None


def along(rank: int, axis: int, distance: int) -> tuple[int, ...]:
    """A position that is 0 on every other axis."""
    return tuple(distance * (each == axis) for each in range(rank))


def starts(op: Op) -> list[tuple[int, ...]]:
    """Where each operand of a concatenation begins."""
    axis = op.attrs.get("axis", 0)
    ends = accumulate((x.shape[axis] for x in op.operands[:-1]), initial=0)
    return [along(len(op.result.shape), axis, end) for end in ends]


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
