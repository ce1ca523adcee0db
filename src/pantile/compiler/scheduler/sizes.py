"""Sizes as functions of the tiles that a schedule leaves open, so that one trace stands for every schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pantile.ir.core import Axis, Value
from pantile.ir.errors import CompileError
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks

Numbers = Any
"""One number, or a NumPy array with one for each candidate schedule."""


class Size(NamedTuple):
    """`factor` times each of `tiles`. `name` tells apart fixed axes of one length."""

    factor: float
    tiles: tuple[str, ...] = ()
    name: str | None = None

    def at(self, tiles: Mapping[str, Numbers]) -> Numbers:
        value: Numbers = self.factor
        for name in self.tiles:
            value = value * tiles[name]
        return value


Shape = tuple[Size, ...]
"""Without the axes that always have one element."""


def count(shape: Shape, tiles: Mapping[str, Numbers]) -> Numbers:
    total: Numbers = 1.0
    for size in shape:
        total = total * size.at(tiles)
    return total


def axes_of(probe: Program, free: Sequence[str], retrace: Callable[[Mapping[str, int]], Program]) -> dict[Value, Shape]:
    """Every axis of every value.

    An axis that has its tile's name has that tile's size. Any other, such as one that a reshape makes, is found by
    tracing again with each tile doubled.
    """
    values = _values(probe)

    def is_tile(axis: Axis) -> bool:
        return axis.name is not None and axis.name in free and axis.size == probe.tiles[axis.name]

    def is_fixed(axis: Axis) -> bool:
        return axis.size == 1 or (axis.name is not None and axis.name not in free and axis.name.isidentifier())

    doubled: dict[str, list[Value]] = {}
    if not all(is_tile(axis) or is_fixed(axis) for value in values for axis in value.type.axes):
        for name in free:
            try:
                others = _values(retrace({name: 2 * probe.tiles[name]}))
            except CompileError:
                continue
            if [len(value.shape) for value in others] == [len(value.shape) for value in values]:
                doubled[name] = others

    def size_of(place: int, position: int, axis: Axis) -> Size:
        if is_tile(axis):
            return Size(1, (str(axis.name),))
        growing = tuple(name for name, others in doubled.items() if others[place].shape[position] > 1.4 * axis.size)
        return Size(axis.size / Size(1, growing).at(probe.tiles), growing, None if growing else axis.name)

    return {
        value: tuple(size_of(place, position, axis) for position, axis in enumerate(value.type.axes))
        for place, value in enumerate(values)
    }


def squeezed(axes: Shape) -> Shape:
    return tuple(size for size in axes if size.tiles or size.factor > 1)


def _values(program: Program) -> list[Value]:
    found = (
        value
        for block in blocks(program.body)
        for value in (*block.params, *(result for op in block.ops for result in op.results))
    )
    return [value for value in found if value.shape]
