"""Decides whether TMA can carry out a memory op, and in which boxes."""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.compiler.layout.blocked import contiguous_axis, is_aligned
from pantile.compiler.tile.masks import accessed, extents
from pantile.ir import integers
from pantile.ir.core import Op
from pantile.ir.dtypes import bool_, int32
from pantile.ir.ops.tile import Index
from pantile.ir.program import ALIGNMENT, Program, Stride, TensorMap
from pantile.ir.scheduled import Boxes
from pantile.ir.shared_tile import SharedTile
from pantile.targets.instructions import BulkCopy


def obstacle(op: Op, program: Program, tma: BulkCopy) -> str | None:
    """Why TMA cannot carry out this op, or None if it can."""
    tensor, index = program.tensors[op.attrs["tensor"]], op.attrs["index"]
    inner = contiguous_axis(op, tensor)
    if any(entry.kind == "gather" for entry in index):
        return "it is a gather"
    if tensor.listed:
        return "it is a member of a list"
    if tensor.dtype is bool_:
        return "it holds booleans"
    if inner is None:
        return "no axis of its tile is contiguous"
    if not is_aligned(tensor):
        return "its rows do not all start on a 16-byte boundary"
    if program.index_dtype is not int32:
        return "a size is above 2^30"
    for entry, stride, start, dim in zip(index, tensor.strides, op.operands, tensor.dims, strict=False):
        known = integers.facts(start)
        if not (integers.fits(known, int32) or entry.inside):
            return "an index may not fit in 32 bits"
        if stride is Stride.ZERO and (entry.kind == "span" or not entry.inside):
            return "it is broadcast"
        if op.name != "load" and entry.kind == "span" and known.low < 0 and not entry.inside:
            return "it may start before the tensor"
        if (skip := _skip(op, entry)) > 1 and (
            op.name != "load" or skip > tma.step or skip * op.result.shape[entry.axis] > tma.side
        ):
            return "its span has a stride that TMA cannot take"
        unit = ALIGNMENT // tensor.dtype.bytes
        if stride is Stride.UNIT and (not integers.is_multiple(start, unit) or accessed(op).shape[inner] % unit):
            return "its span along a row is not 16-byte aligned"
        if stride is Stride.UNIT and op.name != "load" and program.dims[dim] % unit:
            return "its rows do not end on a 16-byte boundary"
    narrowed = _narrowed(op)
    if len(narrowed) > 1 or any(index[d].axis == inner or not index[d].inside or index[d].step > 1 for d in narrowed):
        return "its span is narrowed in a way that TMA cannot clip"
    if sum(stride is not Stride.ZERO for stride in tensor.strides) + 2 * len(narrowed) > tma.rank:
        return "it has too many dimensions"
    return None


def _skip(op: Op, entry: Index) -> int:
    return entry.step if entry.axis is not None and accessed(op).shape[entry.axis] > 1 else 1


def _narrowed(op: Op) -> list[int]:
    """The dimensions that must be clipped before their ends. Loose padding may as well hold the rows that follow."""
    cut = extents(op).keys() - {op.attrs.get("loose")}
    return [dim for dim, entry in enumerate(op.attrs["index"]) if entry.axis in cut and not entry.flush]


def unswizzled(op: Op, inner: int, tma: BulkCopy) -> SharedTile:
    """A form for a tile that threads will read along its rows."""
    tile = SharedTile.plain(accessed(op).dtype, accessed(op).shape, inner)
    if tile.columns <= tma.side:
        return tile
    unit = ALIGNMENT // tile.dtype.bytes
    return replace(tile, panel=max(size for size in range(unit, tma.side + 1, unit) if tile.columns % size == 0))


def boxes(op: Op, program: Program, tile: SharedTile, tma: BulkCopy, ranks: int = 1) -> Boxes | None:
    """The boxes that cover `tile`, shared among `ranks` if they divide evenly; None if it cannot be covered."""
    box = list(tile.shape)
    box[tile.inner] = tile.panel
    share = list(tile.shape)
    rank_step = None
    outer = next((axis for axis in tile.order[:-1] if tile.shape[axis] > 1), None)
    if ranks > 1 and tile.columns // tile.panel % ranks == 0:
        share[tile.inner] //= ranks
    elif ranks > 1 and outer is not None and tile.rows % (8 * ranks) == 0 and tile.shape[outer] % ranks == 0:
        box[outer] = share[outer] = tile.shape[outer] // ranks
    if share != list(tile.shape):
        rank_step = tuple(0 if part == whole else part for part, whole in zip(share, tile.shape, strict=True))
    if outer is not None and box[outer] > tma.side:
        box[outer] = max((size for size in range(8, tma.side + 1, 8) if box[outer] % size == 0), default=box[outer])
    if max(box) > tma.side or (box != list(tile.shape) and math.prod(box) * tile.dtype.bytes % tile.align):
        return None
    origins: list[tuple[int, ...]] = [()]
    for size, step in zip(share, box, strict=True):
        origins = [(*origin, start) for origin in origins for start in range(0, size, step)]

    tensor, index = program.tensors[op.attrs["tensor"]], op.attrs["index"]
    dim_of = {entry.axis: dim for dim, entry in enumerate(index) if entry.kind == "span"}
    spans = [dim_of[axis] for axis in reversed(tile.order) if axis in dim_of]
    points = [d for d in reversed(range(len(index))) if d not in spans and tensor.strides[d] is not Stride.ZERO]
    sides = (*(box[index[dim].axis] for dim in spans), *(1 for _ in points))
    ragged = next((spans.index(dim) for dim in _narrowed(op)), None)
    skips = tuple(_skip(op, index[dim]) for dim in spans)
    tensor_map = TensorMap(tensor.name, (*spans, *points), sides, tile.swizzle, ragged, skips * (max(skips) > 1))
    found = Boxes(tensor_map, tuple(origins), ranks if rank_step else 1, rank_step)
    axis = op.attrs.get("loose")
    if axis not in extents(op) or not tile.swizzle or tensor_map.skips or not index[dim_of[axis]].flush:
        return found
    if axis != tile.inner and index[dim_of[axis]].inside and integers.is_multiple(op.operands[dim_of[axis]], box[axis]):
        return replace(found, edge=axis, last=replace(tensor_map, remainder=True))
    return replace(found, edge=axis) if box[axis] < tile.shape[axis] else found
