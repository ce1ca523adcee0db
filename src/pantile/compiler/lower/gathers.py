"""Gathers and histograms within a tile, both through shared memory."""

from __future__ import annotations

from pantile.compiler.lower import shared
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads, vector
from pantile.ir.core import Op, Value


def _is_inside(b: Threads, index: Value, end: Value | int) -> Value:
    return b.all(b.apply("ge", index, 0), b.apply("lt", index, end))


@rule("take_along_axis")
def _take_along_axis(s: Scope, op: Op, x: Value, index: Value, *extent: Value) -> Value:
    b, axis, source, layout = s.b, op.attrs["axis"], op.operands[0], op.result.type.layout
    home = shared.at_start(b, op.attrs["scratch"])
    shared.write(b, home, x, source.type.layout)
    strides = {**home.tile.row_strides(), home.tile.inner: x.dtype.bytes}
    others = [stride * (i != axis and source.shape[i] > 1) for i, stride in sorted(strides.items())]
    first = b.add(home.address, *map(b.mul, b.origin(layout), others))
    addresses = b.add(first, b.mul(index, strides[axis]), b.constant(layout.offsets @ others))
    mask = _is_inside(b, index, extent[0] if extent else source.shape[axis])
    return b.value("load_shared", [addresses, mask], vector(x.dtype, layout.count), buffer=home.buffer, width=1)


@rule("histogram")
def _histogram(s: Scope, op: Op, x: Value) -> Value:
    b, layout = s.b, op.result.type.layout
    home = shared.at_start(b, op.attrs["scratch"])
    shared.write(b, home, b.splat(b.constant(0), layout.count), layout)
    b.barrier()  # none is added between two writes to one buffer
    mask = b.all(b.owns(op.operands[0].type.layout), _is_inside(b, x, layout.shape[0]))
    operands = [b.add(home.address, b.mul(x, x.dtype.bytes)), mask, b.splat(b.constant(1), x.type.count)]
    b.op("atomic_shared", operands, [x.type], kind="add", buffer=home.buffer, width=1)
    return shared.read(b, home, layout)
