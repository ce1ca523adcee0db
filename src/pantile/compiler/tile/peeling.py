"""Peels a long row that starts off a 16-byte boundary, as those of an odd vocabulary do, so that it moves in vectors.

Every tile along the row becomes three: the head up to the first boundary, the whole vectors, and the tail. Each op is
made for each of them, and a reduction along the row joins theirs. A sum's bits then depend on where its row
starts, so one is peeled only if the schedule's cluster names the row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from pantile.compiler.analysis.sharding import obstacle, sharded_dimension
from pantile.compiler.layout.blocked import contiguous_axis, is_aligned
from pantile.compiler.options import Options
from pantile.compiler.tile.masks import accessed
from pantile.ir import integers
from pantile.ir.core import Axis, Block, Op, Type, Value
from pantile.ir.dtypes import int32
from pantile.ir.ops import OPS
from pantile.ir.program import ALIGNMENT, Program, Stride
from pantile.ir.rewrite import Rewriter, slice_for

_SHORTEST = 2048  # elements of a tile that is worth it


class _Part(NamedTuple):
    start: Value
    axis: Axis
    is_body: bool


def peel_rows(program: Program, options: Options) -> bool:
    if (anchor := _anchor(program)) is None:
        return False
    tile, body = accessed(anchor), program.body
    size, vector = tile.type.count, ALIGNMENT // tile.dtype.bytes
    along = [op for op in body.walk() if any(size in x.shape for x in (*op.operands, *op.results))]
    axes = {axis for op in along for x in (*op.operands, *op.results) for axis in x.type.axes if axis.size == size}
    if len(axes) > 1 or size < vector * options.threads or obstacle(program, size):
        return False
    if not {*body.ops}.issuperset(along) or any(op.blocks or op.name in ("atomic", "pad") for op in along):
        return False
    sums = any(op.attrs.get("kind") == "add" and op.result.dtype.is_float for op in along)
    if sums and not sharded_dimension(program, options.schedule):
        return False
    (axis,), starts = axes, anchor.operands[: len(anchor.attrs["index"])]
    first = body.ops.index(along[0])
    early = slice_for(Block(ops=body.ops[first:]), [*starts, *([axis.extent] if axis.extent else [])])
    if any(OPS[op.name].effects for op in early):
        return False
    b = Rewriter(program)
    with b.rewriting(body) as ops:
        b.keep(*ops[:first], *early)
        lead = b.value("to_boundary", starts, Type(int32), tensor=anchor.attrs["tensor"])
        parts = _parts(b, axis, integers.assume(lead, 0, vector - 1), vector)
        pieces: list[dict[Value, Value]] = [{} for _ in parts]
        for op in (op for op in ops[first:] if op not in early):
            b.location = op.location
            if op not in along:
                b.keep(op)
                continue
            made = [_make(b, op, size, part, own, op is anchor) for part, own in zip(parts, pieces, strict=True)]
            if op.results and size not in op.result.shape:
                b.define("broadcast", [reduce(partial(b.apply, op.attrs["kind"]), (x for (x,) in made))], op.result)
    return True


def _anchor(program: Program) -> Op | None:
    """The access whose boundaries count. A store loses the most by missing them."""
    found = []
    for op in (op for op in program.body.ops if op.name in ("load", "store")):
        tensor, tile = program.tensors[op.attrs["tensor"]], accessed(op)
        axis = contiguous_axis(op, tensor) if tile.type.count >= _SHORTEST else None
        is_row = axis is not None and tile.shape[axis] == tile.type.count
        has_points = not any(x.shape for x in op.operands[: len(op.attrs["index"])])
        if is_row and has_points and tensor.aligned and tensor.strides.count(Stride.UNIT) == 1:
            found += [] if is_aligned(tensor) else [op]
    return min(found, key=lambda op: (op.name != "store", accessed(op).dtype.bytes), default=None)


def _parts(b: Rewriter, axis: Axis, lead: Value, vector: int) -> list[_Part]:
    extent = axis.extent or b.constant(axis.size)
    head = integers.assume(b.apply("minimum", lead, extent), 0, vector - 1)
    rest = integers.assume(b.apply("sub", extent, head), 0, axis.size)
    tail = b.apply("mod", rest, vector)
    body = integers.assume(b.apply("sub", rest, tail), 0, axis.size, vector)
    return [
        _Part(head, replace(axis, extent=body), True),
        _Part(b.constant(0), Axis(vector, head), False),
        _Part(b.apply("add", head, body), Axis(vector, tail), False),
    ]


def _make(b: Rewriter, op: Op, size: int, part: _Part, pieces: dict[Value, Value], is_anchor: bool) -> Sequence[Value]:
    """The op for one part. Its results are added to that part's `pieces`."""
    operands, attrs = [pieces.get(x, x) for x in op.operands], dict(op.attrs)
    if "index" in attrs:
        index = list(attrs["index"])
        for i, entry in enumerate(index):
            if entry.kind == "span" and accessed(op).shape[entry.axis] == size:
                shift = b.apply("mul", b.cast(part.start, operands[i].dtype), entry.step)
                operands[i], index[i] = b.apply("add", operands[i], shift), replace(entry, flush=False)
        attrs["index"] = tuple(index)
        if not (part.is_body and any(x.shape for x in operands[: len(index)])):
            attrs["peeled"] = "rim" if not part.is_body else "anchor" if is_anchor else "body"
    types = [Type(x.dtype, tuple(part.axis if each.size == size else each for each in x.type.axes)) for x in op.results]
    results = b.op(op.name, operands, types, **attrs).results
    for old, new in zip(op.results, results, strict=True):
        new.facts, new.name = old.facts, old.name
        if size in old.shape:
            pieces[old] = b.apply("add", new, part.start) if op.name == "iota" else new
    return results
