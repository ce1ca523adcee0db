"""Loads a shifted or strided span through the aligned vectors that cover it."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from pantile.compiler.layout.blocked import gathers_along, is_aligned
from pantile.compiler.lower.memory import Access, access_of, live_elements
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import runs
from pantile.compiler.lower.threads import vector
from pantile.compiler.tile.taps import split_shift
from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import uint32
from pantile.ir.program import ALIGNMENT


@rule("load")
def _load(s: Scope, op: Op, *_: Value) -> Value:
    access = access_of(s, op)
    return ("tap" in op.attrs and _by_covering(s, access)) or access.load()


def _by_covering(s: Scope, access: Access) -> Value | None:
    """None where no vector would be aligned in every thread, and lie wholly inside or outside its row."""
    b, op, layout = s.b, access.op, access.layout
    tensor, dim = b.program.tensors[op.attrs["tensor"]], op.attrs["tap"]
    entry, (unshifted, shift) = op.attrs["index"][dim], split_shift(op.operands[dim])
    start, run = s.values[unshifted] if unshifted else b.constant(0), layout.run(entry.axis)
    edges = integers.facts(start).divisor, b.program.dims[tensor.dims[dim]]
    whole = math.gcd(ALIGNMENT // tensor.dtype.bytes, entry.step * run)
    widest = math.gcd(whole, *edges)
    if widest < whole and entry.step == 1 and shift % whole == 0:
        return None  # it may yet be aligned at run time
    if widest == 1 or not is_aligned(tensor) or gathers_along(op, entry.axis):
        return None
    order = runs(layout, entry.axis, run)
    heads, index, indices = order[::run], list(op.attrs["index"]), list(access.indices)
    index[dim], indices[dim] = replace(entry, inside=True), start
    at_heads = replace(access, op=replace(op, attrs={**op.attrs, "index": tuple(index)}), indices=indices)
    _, (base, offsets, allowed) = at_heads.place(1, order=heads)
    own = b.add(b.cast(start, uint32), b.cast(b.mul(b.origin(layout)[entry.axis], entry.step), uint32))
    columns = b.add(own, b.constant(layout.offsets[heads, entry.axis] * entry.step, uint32))

    def piece(first: int, width: int) -> Value:
        column = b.add(columns, b.constant(first % 2**32, uint32))
        inside = b.apply("lt", column, b.cast(b.size(tensor.dims[dim]), uint32))
        place = base, b.add(offsets, first), b.all(allowed, inside)
        attrs = {"tensor": tensor.name, "cache": op.attrs.get("cache"), "width": width}
        type_ = vector(tensor.dtype, len(heads) * width)
        return b.once((*place, *attrs.values()), lambda: b.value("load_global", place, type_, **attrs))

    pieces: list[Value] = []
    picks = [0] * layout.count
    for first, width, wanted in _pieces([shift + entry.step * i for i in range(run)], widest):
        before = sum(each.type.count for each in pieces)
        pieces.append(piece(first, width))
        for head in range(len(heads)):
            for i, position in wanted:
                picks[order[head * run + i]] = before + head * width + position - first
    data, extent = b.take(pieces, picks), access.extents.get(entry.axis)
    if extent is None or integers.is_multiple(extent, run):
        return data
    live = live_elements(b, layout, {entry.axis: extent}, range(layout.count))
    return b.apply("where", live, data, b.constant(0, tensor.dtype))


def _pieces(positions: list[int], widest: int) -> list[tuple[int, int, list[tuple[int, int]]]]:
    """The start and width of the narrowest aligned piece of each vector, with the numbered positions that it holds."""
    vectors: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for i, position in enumerate(positions):
        vectors[position // widest].append((i, position))
    found = []
    for wanted in vectors.values():
        low, high = wanted[0][1], wanted[-1][1]
        width = 1 << (low ^ high).bit_length()
        found.append((low // width * width, width, wanted))
    return found
