"""The tiles that all the kernels of a backward pass must share, and the sizes that they are given.

A kernel's result does not depend on its free tiles, but its parts may: a sum over the rows before a tile, beside one
within it. Parts that separate kernels compute add up only if those cut the dimension alike.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TypeGuard

from pantile.ir.core import Op, Value
from pantile.ir.flow import closure
from pantile.ir.program import Program
from pantile.ir.rewrite import users
from pantile.language.autodiff.activity import DOTS, WRITES, written
from pantile.language.definition import Traced

_ELEMENTS = 8192  # in the largest tile
_LONGEST, _LONGEST_OF_SEVERAL = 1024, 64
_SHORTEST_FOR_DOTS = 16


def shows_boundaries(program: Program, name: str, grid: Mapping[int, str]) -> bool:
    """Whether anything but its own elements' positions tells where one of a name's tiles ends. `grid` has the free."""
    ops, used = list(program.body.walk()), users(program.body)
    roots = [op.result for op in ops if op.name == "program_index" and grid.get(op.attrs["axis"]) == name]
    roots += [op.blocks[0].params[0] for op in ops if op.name == "for" and op.attrs.get("dim") == name]
    scalars = closure(roots, lambda value: (op.result for op in used[value] if _is_integer_scalar(op)))
    axes = [axis for op in ops for value in op.results for axis in value.type.axes]
    if any(axis.extent in scalars and axis.name != name for axis in axes):
        return True
    counters = [op.result for op in ops if op.name == "iota" and op.result.type.axes[0].name == name]
    ramps = closure(counters, lambda value: (op.result for op in used[value] if _is_scaling(op, scalars)))

    def hides(op: object, value: Value) -> bool:
        if not isinstance(op, Op):
            return False
        if op.name in ("load", *WRITES):
            tile, pairs = op.result if op.name == "load" else written(op), zip(op.attrs["index"], op.operands)
            own = [x for entry, x in pairs if entry.kind == "span" and tile.type.axes[entry.axis].name == name]
            return own.count(value) == op.operands.count(value)
        is_index = op.name == "add" and op.operands[0] in scalars and op.operands[1] in ramps
        skips_tiles = op.name == "for" and "sweep" in op.attrs and value not in op.operands[1:]
        return is_index or skips_tiles or _is_integer_scalar(op) or (value in ramps and _is_scaling(op, scalars))

    cuts = (op for op in ops if op.name in ("slice", "concatenate", "take_along_axis"))
    if any(op.operands[0].type.axes[op.attrs["axis"]].name == name for op in cuts):
        return True
    return not all(hides(op, value) for value in scalars | ramps for op in used[value])


def _is_integer_scalar(op: object) -> TypeGuard[Op]:
    if not isinstance(op, Op) or op.blocks or op.name in ("load", *WRITES) or len(op.results) != 1:
        return False
    return not op.result.shape and not op.result.dtype.is_float and not any(x.shape for x in op.operands)


def _is_scaling(op: object, scalars: Collection[Value]) -> TypeGuard[Op]:
    return isinstance(op, Op) and op.name in ("mul", "cast") and not any(x in scalars for x in op.operands)


def bounded_steps(traced: Traced) -> set[str]:
    """The tiles of loops over a dimension whose size has a known bound. One that covers it would fold its loops."""
    stepped = {op.attrs.get("dim") for op in traced.program.body.walk() if op.name == "for"}
    cuts = traced.tiling.dims.items()
    return {name for name, dims in cuts if name in stepped and any(x in traced.wholes or x.isdigit() for x in dims)}


def largest(program: Program, tiles: Mapping[str, int], having: str | None = None) -> int:
    """The elements of the largest tile, or of those `having` an axis, with these tiles and with 1 for the others."""
    shapes = [value.type.axes for op in program.body.walk() for value in op.results]
    sizes = {**dict.fromkeys(program.tiles, 1), **tiles}
    chosen = [axes for axes in shapes if having is None or any(axis.name == having for axis in axes)]
    return max((math.prod(sizes.get(axis.name or "", axis.size) for axis in axes) for axes in chosen), default=1)


def pinned_sizes(traced: Traced, names: Collection[str], pinned: Mapping[str, int]) -> dict[str, int]:
    """`pinned`, with a power of two for each of the names."""
    program = traced.program
    sizes, has_dots = dict(pinned), any(op.name in DOTS for op in program.body.walk())
    for name in sorted(set(names) - sizes.keys()):
        room = max(_ELEMENTS // largest(program, sizes, name), _SHORTEST_FOR_DOTS if has_dots else 1)
        longest = _LONGEST_OF_SEVERAL if has_dots or len(program.tiles) > 1 else _LONGEST
        if name in traced.wholes:  # a longer tile would pad the whole dimension too
            longest = min(longest, max(1 << (traced.wholes[name].tile - 1).bit_length(), _SHORTEST_FOR_DOTS))
        sizes[name] = min(1 << room.bit_length() - 1, longest)
    return sizes
