"""Gathers and scatters within a tile, both through shared memory."""

from __future__ import annotations

from pantile.compiler.lower import shared
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import Home
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout


def _is_inside(b: Threads, index: Value, end: Value | int) -> Value:
    return b.all(b.apply("ge", index, 0), b.apply("lt", index, end))


def _addresses(b: Threads, home: Home, index: Value, layout: Layout, axis: int) -> Value:
    """Of the element that is at each index along `axis`, and where the index itself is along the others."""
    tile = home.tile
    strides = {**tile.row_strides(), tile.inner: tile.dtype.bytes}
    others = [stride * (i != axis and tile.shape[i] > 1) for i, stride in sorted(strides.items())]
    first = b.add(home.address, *map(b.mul, b.origin(layout), others))
    return b.add(first, b.mul(index, strides[axis]), b.constant(layout.offsets @ others))


@rule("take_along_axis")
def _take_along_axis(s: Scope, op: Op, x: Value, index: Value, *extent: Value) -> Value:
    b, axis, layout = s.b, op.attrs["axis"], op.result.type.layout
    home = shared.at_start(b, op.attrs["scratch"])
    shared.write(b, home, x, op.operands[0].type.layout)
    mask = _is_inside(b, index, extent[0] if extent else home.tile.shape[axis])
    operands = [_addresses(b, home, index, layout, axis), mask]
    return b.value("load_shared", operands, vector(x.dtype, layout.count), buffer=home.buffer, width=1)


@rule("scatter_add")
def _scatter_add(s: Scope, op: Op, values: Value, index: Value) -> Value:
    b, axis, given, layout = s.b, op.attrs["axis"], op.operands[0].type.layout, op.result.type.layout
    home = shared.at_start(b, op.attrs["scratch"])
    shared.write(b, home, b.splat(b.constant(0, values.dtype), layout.count), layout)
    b.barrier()  # none is added between two writes to one buffer
    mask = b.all(b.owns(given), _is_inside(b, index, layout.shape[axis]))
    operands = [_addresses(b, home, index, given, axis), mask, values]
    b.op("atomic_shared", operands, [values.type], kind="add", buffer=home.buffer, width=1)
    return shared.read(b, home, layout)
