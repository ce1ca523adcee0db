"""Ops that compute in registers, and those that move a tile between registers and shared memory."""

from __future__ import annotations

import numpy as np

from pantile.compiler.layout.blocked import along, free_conversion, registers_within, starts
from pantile.compiler.lower import shared
from pantile.compiler.lower.memory import live_elements, lowered_extents
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import vector
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import bool_, int32
from pantile.ir.ops import OPS

_BRANCH_FROM = 16  # elements in a thread above which a mask is skipped by a branch when the tile is whole


@rule(*(name for name, declaration in OPS.items() if declaration.elementwise and name != "asm"))
def elementwise(s: Scope, op: Op, *_: Value) -> Value:
    layout = op.result.type.layout
    return s.b.splat(s.b.apply(op.name, *s.onto(op.operands, layout), dtype=op.result.dtype), layout.count)


@rule("predicated")
def _predicated(s: Scope, op: Op, x: Value, y: Value, conditions: Value) -> Value:
    b, operands = s.b, s.onto(op.operands[:2], op.result.type.layout)
    idle = b.all(*(b.apply("not", b.take([conditions], [i])) for i in range(conditions.type.count)))
    return b.branch(idle, lambda: operands[:1], lambda: [b.apply(op.attrs["kind"], *operands)])[0]


@rule("hold")
def _hold(s: Scope, op: Op, x: Value) -> Value:
    """Adds to each register the sign of a size, which only Pantile knows to be 0."""
    b, (count, rest) = s.b, divmod(x.type.count * x.dtype.bytes, 4)
    if rest or x.dtype is bool_:
        return x
    dim = next(dim for dim in b.program.dims if not dim.isdigit())
    size = b.op("size", (), [Type(b.program.index_dtype)], dim=dim).result
    zero = b.cast(b.apply("shr", size, size.dtype.bits - 1), int32)
    return b.value("repack", [b.add(b.value("repack", [x], vector(int32, count)), zero)], x.type)


@rule("iota")
def _iota(s: Scope, op: Op) -> Value:
    layout = op.result.type.layout
    return s.b.add(s.b.origin(layout)[0], s.b.constant(layout.offsets[:, 0]))


@rule("broadcast")
def _broadcast(s: Scope, op: Op, x: Value) -> Value:
    return s.b.splat(s.onto(op.operands, op.result.type.layout)[0], op.result.type.layout.count)


@rule("transpose", "reshape", "matrix_view")
def _rename(s: Scope, op: Op, x: Value) -> Value:
    return x


@rule("reinterpret")
def _reinterpret(s: Scope, op: Op, x: Value) -> Value:
    return s.b.value("repack", [x], vector(op.result.dtype, op.result.type.layout.count))


@rule("slice")
def _slice(s: Scope, op: Op, x: Value) -> Value:
    start = along(len(op.result.shape), op.attrs["axis"], op.attrs["start"])
    return s.b.take([x], registers_within(op.operands[0].type.layout, op.result.type.layout, start, s.b.count) or ())


@rule("concatenate")
def _concatenate(s: Scope, op: Op, *parts: Value) -> Value:
    places = zip(op.operands, starts(op), strict=True)
    picks = [registers_within(op.result.type.layout, x.type.layout, start, s.b.count) or () for x, start in places]
    return s.b.take(parts, np.argsort(np.concatenate(picks)).tolist())


@rule("mask")
def _mask(s: Scope, op: Op, x: Value, *_: Value) -> Value:
    b, layout, cut = s.b, op.result.type.layout, lowered_extents(s, op)
    (other,) = s.onto(op.operands[1:2], layout)

    def masked() -> list[Value]:
        return [b.apply("where", live_elements(b, layout, cut, range(layout.count)), x, other)]

    if layout.count <= _BRANCH_FROM or not op.attrs.get("branches", True):
        return masked()[0]
    whole = b.all(*(b.apply("ge", extent, layout.shape[axis]) for axis, extent in cut.items()))
    return b.branch(whole, lambda: [x], masked)[0]


@rule("convert_layout")
def _convert_layout(s: Scope, op: Op, x: Value) -> Value:
    source, result = op.operands[0].type.layout, op.result.type.layout
    if "scratch" in op.attrs:
        return shared.exchange(s.b, op.attrs["scratch"], x, source, result)
    return s.b.take([x], free_conversion(source, result, s.b.count) or ())


@rule("write_shared")
def _write_shared(s: Scope, op: Op, *parts: Value) -> Value:
    assert op.result.type.storage is not None
    home = shared.at_start(s.b, op.result.type.storage)
    if home.buffer.doubled:
        half = s.b.read(s.toggles[home.buffer])
        s.b.op("write", [s.toggles[home.buffer], s.b.apply("xor", half, 1)])
        home = shared.Home(home.tile, home.buffer, s.b.add(home.address, s.b.mul(half, home.tile.slot_bytes)))
    for x, data, start in zip(op.operands, parts, starts(op), strict=True):
        shared.write(s.b, home, data, x.type.layout, start)
    return home.address


@rule("read_shared")
def _read_shared(s: Scope, op: Op, address: Value) -> Value:
    return shared.read(s.b, s.home(op.operands[0]), op.result.type.layout, op.attrs.get("start"))
