"""Layouts: which thread holds which element of a tile, and in which register.

Each axis is a mixed-radix number. Each of its digits, a `Factor`, is also a digit of the register index or of the
thread index, so an element's position is the sum of a part that depends on the thread and a constant that depends
on the register. Lanes and warps are the low and high digits of the thread index. Threads that differ only in
digits that no factor uses hold copies.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

_WIDEST_WARP = 64


@dataclass(frozen=True)
class Factor:
    """A digit with `size` values, worth `stride` in the thread index or the register index."""

    size: int
    stride: int
    over_threads: bool

    def __repr__(self) -> str:
        return f"{self.size}{'t' if self.over_threads else 'r'}{self.stride}"


def registers(size: int, stride: int) -> Factor:
    return Factor(size, stride, False)


def threads(size: int, stride: int) -> Factor:
    return Factor(size, stride, True)


@dataclass(frozen=True)
class Layout:
    """For each axis its factors, least significant first. Build one with `of`, which makes equal layouts equal."""

    axes: tuple[tuple[Factor, ...], ...]

    @staticmethod
    def of(*axes: Sequence[Factor]) -> Layout:
        """Drops factors of 1, numbers registers densely in the order of their strides, and merges neighbours."""
        kept = [[factor for factor in axis if factor.size > 1] for axis in axes]
        places = [(f.stride, -i, j) for i, axis in enumerate(kept) for j, f in enumerate(axis) if not f.over_threads]
        stride = 1
        for _, i, j in sorted(places):
            kept[-i][j] = registers(kept[-i][j].size, stride)
            stride *= kept[-i][j].size
        merged: list[list[Factor]] = [[] for _ in kept]
        for axis, out in zip(kept, merged, strict=True):
            for factor in axis:
                alike = out and out[-1].over_threads == factor.over_threads
                if alike and out[-1].size * out[-1].stride == factor.stride:
                    out[-1] = replace(out[-1], size=out[-1].size * factor.size)
                else:
                    out.append(factor)
        return Layout(tuple(tuple(axis) for axis in merged))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in axis) for axis in self.axes)

    @cached_property
    def count(self) -> int:
        """Elements that each thread holds."""
        return math.prod(factor.size for _, _, factor in self.digits(over_threads=False))

    def digits(self, *, over_threads: bool) -> Iterator[tuple[int, int, Factor]]:
        """Each factor of one kind, after its axis and what it is worth along that axis."""
        for axis, factors in enumerate(self.axes):
            weight = 1
            for factor in factors:
                if factor.over_threads == over_threads:
                    yield axis, weight, factor
                weight *= factor.size

    def _positions(self, count: int, over_threads: bool) -> NDArray[np.int64]:
        positions = np.zeros((count, len(self.axes)), np.int64)
        for axis, weight, factor in self.digits(over_threads=over_threads):
            positions[:, axis] += np.arange(count) // factor.stride % factor.size * weight
        return positions

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """The part of each register's position that is the same in every thread, as `[register, axis]`."""
        return self._positions(self.count, over_threads=False)

    def origins(self, count: int) -> NDArray[np.int64]:
        """The position of each of `count` threads' first register, as `[thread, axis]`."""
        return self._positions(count, over_threads=True)

    def registers_at(self, offsets: NDArray[np.int64]) -> list[int] | None:
        """The register at each of these offsets, or None if one is not held."""
        table = {tuple(offset): register for register, offset in enumerate(self.offsets.tolist())}
        found = [table.get(tuple(offset), -1) for offset in offsets.tolist()]
        return None if -1 in found else found

    def run(self, axis: int) -> int:
        """How many neighbouring elements along `axis` a thread holds, starting at a multiple of that number."""
        length = 1
        for factor in self.axes[axis]:
            if factor.over_threads:
                break
            length *= factor.size
        return length

    @property
    def holders(self) -> int:
        """How many threads hold different elements."""
        return math.prod(factor.size for _, _, factor in self.digits(over_threads=True))

    def with_axis(self, axis: int, factors: Sequence[Factor]) -> Layout:
        return Layout.of(*self.axes[:axis], factors, *self.axes[axis + 1 :])

    def collapse(self, shape: Sequence[int]) -> Layout:
        """The layout of a tile of `shape` that broadcasts onto this one."""
        return Layout.of(*(axis if size > 1 else () for axis, size in zip(self.axes, shape, strict=False)))

    def partials(self, axes: Sequence[int]) -> Layout:
        """The layout when each thread has reduced its own elements along `axes`. A new last axis has those threads."""
        crossed = sorted((f for axis in axes for f in self.axes[axis] if f.over_threads), key=lambda f: f.stride)
        return Layout.of(*(() if axis in axes else factors for axis, factors in enumerate(self.axes)), crossed)

    def transpose(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Sequence[int]) -> Layout | None:
        """The layout in which every register stays as it is, or None if a factor cannot be split to fit."""
        pending = [factor for axis in self.axes for factor in reversed(axis)]
        axes = []
        for size in reversed(shape):
            axis = []
            while size > 1:
                factor = pending.pop()
                if size % factor.size and factor.size % size:
                    return None
                if factor.size > size:
                    boundary = factor.stride * size
                    if factor.over_threads and boundary.bit_count() > 1 and boundary % _WIDEST_WARP:
                        return None  # shuffles need lanes that are split in powers of two
                    pending.append(replace(factor, size=factor.size // size, stride=factor.stride * size))
                    factor = replace(factor, size=size)
                axis.append(factor)
                size //= factor.size
            axes.append(axis)
        return Layout.of(*reversed(axes))

    def regroup(self, size: int) -> Layout | None:
        """The layout when the elements along the last axis are cut up or joined to make `size`, each in the thread
        that has it. The pieces of an element are neighbouring registers. None if some to be joined are not in one."""
        own = self.shape[-1]
        if size >= own:
            pieces = registers(size // own, 0)
            return Layout.of(*self.axes[:-1], (pieces, *self.axes[-1]))
        split = self.reshape((*self.shape[:-1], size, own // size))
        return None if split is None or self.run(-1) % (own // size) else Layout.of(*split.axes[:-1])

    def resize(self, axis: int, size: int) -> Layout | None:
        """The layout with more or fewer registers at the top of `axis`, and threads as they are; None if none is."""
        factors = list(self.axes[axis])
        stride = self.count
        while factors and not factors[-1].over_threads:
            stride = factors.pop().stride
        period = math.prod(factor.size for factor in factors)
        if size % period:
            return None
        return self.with_axis(axis, [*factors, registers(size // period, stride)])


SCALAR = Layout(())
