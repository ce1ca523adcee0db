"""Ops that compute in registers, and those that move a tile between registers and shared memory."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pantile.compiler.layout.blocked import along, free_conversion, registers_within, starts
from pantile.compiler.lower import shared
from pantile.compiler.lower.memory import live_elements, lowered_extents
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import hidden_zero, vector
from pantile.ir import integers
from pantile.ir.core import Op, Value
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
    b, (count, rest) = s.b, divmod(x.type.count * x.dtype.bytes, 4)
    if rest or x.dtype is bool_:
        return x
    return b.value("repack", [b.add(b.value("repack", [x], vector(int32, count)), hidden_zero(b))], x.type)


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
    (other,), count = s.onto(op.operands[1:2], layout), layout.count

    def masked() -> list[Value]:
        if not op.attrs.get("branches", True) and _in_pairs(op, cut):
            words, fill = (
                b.value("repack", [b.splat(y, n)], vector(int32, n // 2)) for y, n in ((x, count), (other, 2))
            )
            live = live_elements(b, layout, cut, range(0, count, 2))
            return [b.value("repack", [b.apply("where", live, words, fill)], x.type)]
        return [b.apply("where", live_elements(b, layout, cut, range(count)), x, other)]

    if layout.count <= _BRANCH_FROM or not op.attrs.get("branches", True):
        return masked()[0]
    whole = b.all(*(b.apply("ge", extent, layout.shape[axis]) for axis, extent in cut.items()))
    return b.branch(whole, lambda: [x], masked)[0]


def _in_pairs(mask: Op, cut: Mapping[int, Value]) -> bool:
    """Whether the two 16-bit elements of each register are live together, and are replaced by one scalar."""
    layout = mask.result.type.layout
    if mask.result.dtype.bytes != 2 or mask.operands[1].shape or layout.count % 2:
        return False
    first, second = layout.offsets[::2], layout.offsets[1::2]
    apart = [axis for axis in cut if (first[:, axis] != second[:, axis]).any()]
    is_even = (layout.run(axis) % 2 == 0 and integers.is_multiple(cut[axis], 2) for axis in apart)
    return all(is_even) and all((first[:, axis] // 2 == second[:, axis] // 2).all() for axis in apart)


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
