"""Makes one dimension of neighbouring ones that a kernel cannot tell apart, such as an image's height and width.

The kernel is then called on views in which the last has all the elements, and the others one. Short or misaligned rows
become long ones.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

from pantile.ir.core import UNIT, Axis, Op, Value
from pantile.ir.ops import OPS
from pantile.ir.program import ALIGNMENT, NARROW_LIMIT
from pantile.language.binding import Binding, Spec
from pantile.language.definition import Traced
from pantile.language.origins import Blame
from pantile.runtime.array import Array

Run = tuple[str, ...]

_LONG = 512  # elements of an aligned row that tiles fill well enough
_ACCESSES = ("load", "store")


def runs(arrays: Mapping[str, Array], binding: Binding) -> list[Run]:
    """The dimensions that would gain, and that every tensor has all or none of, with no gaps. Longest first."""
    found: dict[Run, None] = {}
    for name, x in arrays.items():
        last = x.strides.index(1, 1) if 1 in x.strides[1:] else 0
        length = x.shape[last] if last else 0
        if length * x.dtype.bytes % ALIGNMENT or (length < _LONG and length & length - 1):
            for first in range(last):
                if length < math.prod(x.shape[first : last + 1]) <= NARROW_LIMIT:
                    found[binding.dims[name][first : last + 1]] = None
    free = (run for run in found if not any(dim.isdigit() for dim in run))  # a number's size is compiled in
    dense = (run for run in free if all(_is_dense(x, binding.dims[name], run) for name, x in arrays.items()))
    return sorted(dense, key=len, reverse=True)


def _is_dense(array: Array, dims: Sequence[str], run: Run) -> bool:
    axes = [axis for axis, dim in enumerate(dims) if dim in run]
    if tuple(dims[axis] for axis in axes) != run:
        return not axes
    return all(array.strides[a] == array.strides[b] * array.shape[b] for a, b in pairwise(axes))


def fused(arrays: Mapping[str, Array], binding: Binding, run: Run) -> tuple[dict[str, Array], Binding]:
    sizes = binding.sizes | dict.fromkeys(run, 1) | {run[-1]: math.prod(binding.sizes[dim] for dim in run)}
    views, specs = {}, {}
    for name, x in arrays.items():
        shape = tuple(sizes[dim] if dim in run else size for dim, size in zip(binding.dims[name], x.shape, strict=True))
        views[name], specs[name] = Array(x.memory, x.offset, shape, x.strides), Spec(shape, binding.specs[name].dtype)
    return views, Binding(sizes, binding.dims, specs)


def is_blind_to(traced: Traced, run: Run) -> bool:
    """Whether the grid tiles these dimensions, and each element along them is treated alike and on its own."""
    program, grid = traced.program, traced.program.grid
    places = {number: axis.dim for number, axis in enumerate(grid) if axis.dim in run}
    is_plain = all(traced.tiling.axes.get(number) == dim and not grid[number].extra for number, dim in places.items())
    is_seen = any(use.tile in run and use.blame is not Blame.ARRANGED for use in traced.tiling.uses)
    if sorted(places.values()) != sorted(run) or not is_plain or is_seen:
        return False
    tiles, placed = _Tiles(traced, places), set[Value]()  # the scalars that come from their sizes and positions
    for op in program.body.ops:
        seen = [x for x in op.operands if x in placed]
        if op.blocks or op.name == "print":
            return False
        is_size = op.name == "size" and op.attrs["dim"] in run
        is_position = op.name == "program_index" and op.attrs["axis"] in places
        if is_size or is_position or (seen and OPS[op.name].elementwise and not op.result.shape):
            placed.add(op.result)
        elif op.name in _ACCESSES:
            if (starts := tiles.starts(op)) is None or seen != starts:
                return False
        elif seen or not tiles.keeps(op, placed):
            return False
    return True


class _Tiles:
    """The axes that a program's own tile of each dimension gives to a value."""

    def __init__(self, traced: Traced, places: Mapping[int, str]) -> None:
        self._program, self._numbers = traced.program, {dim: number for number, dim in places.items()}
        self._axes: set[Axis] = set()

    def starts(self, access: Op) -> list[Value] | None:
        """Its operands along the dimensions. None unless they are the program's own tiles, and its only such axes."""
        index, dims = access.attrs["index"], self._program.tensors[access.attrs["tensor"]].dims
        tile = access.result if access.results else access.operands[len(index)]
        starts, axes = [], []
        for entry, dim, start in zip(index, dims, access.operands, strict=False):
            if dim in self._numbers:
                if (entry.kind, entry.step, entry.inside, entry.flush) != ("span", 1, True, True):
                    return None
                if not self._is_own(dim, start, tile.type.axes[entry.axis]):
                    return None
                starts.append(start)
                axes.append(entry.axis)
        self._axes.update(tile.type.axes[axis] for axis in axes)
        others = [entry.axis for entry, dim in zip(index, dims, strict=True) if dim not in self._numbers]
        is_apart = len(set(axes)) == len(axes) and not set(axes) & set(others)
        named = [axis for axis in tile.type.axes if axis.name in self._numbers or axis in self._axes]
        return starts if is_apart and len(named) == len(axes) else None

    def _is_own(self, dim: str, start: Value, axis: Axis) -> bool:
        number, op = self._numbers[dim], start.op
        size = self._program.grid[number].tile
        if size > 1:
            op = op.operands[0].op if op and op.name == "mul" and op.operands[1].constant == size else None
        return bool(op and op.name == "program_index" and op.attrs["axis"] == number and axis.size == size)

    def keeps(self, op: Op, placed: set[Value]) -> bool:
        """Whether each of its tiles has all the axes or none, and it works along none of them."""
        counts = set()
        for value in (*op.operands, *op.results):
            own = [axis for axis in value.type.axes if axis.name in self._numbers or axis.extent in placed]
            if own and (len(own) != len(self._numbers) or len({axis.extent for axis in own} & placed) != len(own)):
                return False
            counts.add(len(own))
        if counts <= {0} or OPS[op.name].elementwise or op.name in ("broadcast", "transpose"):
            return True
        if op.name == "reshape":
            before, after = ([axis for axis in x.type.axes if axis != UNIT] for x in (op.operands[0], op.result))
            return before == after
        return op.name == "reduce" and 0 not in counts
