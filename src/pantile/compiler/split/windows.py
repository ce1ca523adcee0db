"""Windows: the slice of a tile that one of several blocks finishes."""

from __future__ import annotations

import math
from typing import NamedTuple

from pantile.ir import integers
from pantile.ir.builder import Builder
from pantile.ir.core import Axis, Value


class Cut(NamedTuple):
    """An axis in `pieces` of `size`. The block numbered i takes piece `i // stride % pieces`."""

    size: int
    stride: int
    pieces: int


Window = tuple[Cut | None, ...]
"""An entry for each axis. None is all of it."""


def whole(value: Value) -> Window:
    return (None,) * len(value.shape)


def counts(size: int, most: int) -> list[int]:
    """The numbers of equal pieces that an axis can be cut into, from `most` down to 2."""
    return [count for count in range(min(most, size), 1, -1) if size % count == 0]


def pieces(window: Window) -> int:
    return math.prod(cut.pieces for cut in window if cut)


def elements(value: Value, window: Window) -> int:
    return value.type.count // pieces(window)


class Windows:
    """Where the windows of the block with this `number` lie."""

    def __init__(self, b: Builder, number: Value) -> None:
        self.b, self.number = b, number

    def offset(self, cut: Cut | None) -> Value:
        b = self.b
        if cut is None:
            return b.constant(0)
        return b.apply("mul", b.apply("mod", b.apply("floordiv", self.number, cut.stride), cut.pieces), cut.size)

    def axis(self, axis: Axis, cut: Cut | None) -> Axis:
        if cut is None:
            return axis
        if axis.extent is None:
            return Axis(cut.size)
        rest = self.b.apply("maximum", self.b.apply("sub", axis.extent, self.offset(cut)), 0)
        return Axis(cut.size, integers.assume(self.b.apply("minimum", rest, cut.size), 0, cut.size))

    def axes(self, value: Value, window: Window) -> tuple[Axis, ...]:
        return tuple(map(self.axis, value.type.axes, window))
