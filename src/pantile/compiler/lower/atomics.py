"""Atomics on global memory, on a tensor's window in shared memory, and on its running total in registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pantile.compiler.layout.blocked import contiguous_axis
from pantile.compiler.lower.memory import Access, access_of, stride_of
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.threads import Threads
from pantile.ir import integers
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import DType, int32, int64, limits, uint32
from pantile.ir.ops.tile import identity
from pantile.ir.scheduled import Window

_COMBINING = {"max": "maximum", "min": "minimum"}
_LONGEST_RUN = 8  # of neighbours in one thread, whose bank conflicts a window's swizzle removes


@rule("atomic")
def _atomic(s: Scope, op: Op, *_: Value) -> Value:
    """One thread's release or acquire stands for the whole program's."""
    b, layout = s.b, op.result.type.layout
    given = op.operands[len(op.attrs["index"]) : len(op.operands) - len(op.attrs["cut"])]
    data, access = [b.splat(x, layout.count) for x in s.onto(given, layout)], access_of(s, op)
    allowed = b.all(s.live, b.owns(layout))
    if "window" in op.attrs:
        cells = _Cells.of(b, op.attrs["window"])
        b.branch(cells.fits, lambda: cells.update(access, data[0], allowed), lambda: _reduce(access, data[0], allowed))
        return data[0]  # which nothing reads
    if "vector" in op.attrs:
        _reduce(access, data[0], allowed)
        return data[0]
    if op.attrs["order"] in ("release", "acq_rel"):
        b.barrier()
    (old,) = _whole_or_masked(access, lambda each: [_one_by_one(each, data, allowed)])
    if op.attrs["order"] in ("acquire", "acq_rel"):
        b.barrier()
    return old


def _whole_or_masked(access: Access, update: Callable[[Access], list[Value] | None]) -> list[Value]:
    """A whole tile goes without masks, which cost atomics dearly."""
    b = access.b
    whole = b.all(*(b.apply("ge", extent, access.layout.shape[axis]) for axis, extent in access.extents.items()))
    return b.branch(whole, lambda: update(replace(access, extents={})), lambda: update(access))


def _manner(op: Op) -> dict[str, Any]:
    return {name: op.attrs[name] for name in ("tensor", "kind", "order", "scope")}


def _one_by_one(access: Access, data: list[Value], allowed: Value) -> Value:
    """The old values, in the threads that own them."""
    b, layout, op = access.b, access.layout, access.op
    axis = contiguous_axis(op, b.program.tensors[op.attrs["tensor"]])
    order = list(range(layout.count))
    if axis is not None:  # ptxas branches round masked atomics, once for a run with one mask
        order.sort(key=lambda register: np.delete(layout.offsets[register], axis).tolist())
    _, place = access.place(1, allowed, order)
    old = b.value("atomic_global", [*place, *(b.take([x], order) for x in data)], data[0].type, width=1, **_manner(op))
    return b.take([old], np.argsort(order).tolist())


def _reduce(access: Access, data: Value, allowed: Value) -> None:
    """An atomic whose old values are not wanted, by vectors where none would straddle an edge."""
    b, (width, whole) = access.b, access.width(access.op.attrs.get("vector", 1))

    def by_vectors(each: Access) -> None:
        order, place = each.place(width, allowed)
        b.op("atomic_global", [*place, b.take([data], order)], width=width, **_manner(access.op))

    def singly(each: Access) -> None:
        _one_by_one(each, [data], allowed)

    if width == 1:
        _whole_or_masked(access, singly)
    else:
        b.branch(whole, lambda: _whole_or_masked(access, by_vectors), lambda: singly(access))


def _identity(b: Threads, kind: str, dtype: DType) -> Value:
    """What leaves every value as it is, -0.0 included."""
    if kind in _COMBINING:
        return b.constant(identity(_COMBINING[kind], dtype), dtype)
    if kind == "and":
        return b.constant(-1 if dtype.kind == "int" else limits(dtype)[1], dtype)
    return b.constant(-0.0 if dtype.is_float else 0, dtype)


@rule("open_total")
def _open_total(s: Scope, op: Op) -> Value:
    first = s.b.splat(_identity(s.b, op.attrs["kind"], op.result.dtype), op.attrs["layout"].count)
    return s.b.value("variable", [first], first.type)


@rule("add_to_total")
def _add_to_total(s: Scope, op: Op, total: Value, _: Value) -> None:
    b, kind, (term,) = s.b, op.attrs["kind"], s.onto(op.operands[1:], op.attrs["layout"])
    with b.when(s.live):
        b.op("write", [total, b.apply(_COMBINING.get(kind, kind), b.read(total), b.cast(term, total.dtype))])


@rule("read_total")
def _read_total(s: Scope, op: Op, total: Value) -> Value:
    return s.b.cast(s.b.read(total), op.result.dtype)


@dataclass(frozen=True)
class _Cells:
    """A window as one call uses it: a spare cell for each lane, which takes masked updates, and then the copies.

    Scattered updates go to copies that are interleaved, so that with one for each lane no two meet in a bank. Rows go
    to copies that lie end to end, swizzled so that lanes which each hold a run of neighbours meet different banks.

    Attributes:
        sizes: Of the tensor.
        count: Its elements, or 0 if it does not fit.
        copies: A power of two, up to the warp size.
    """

    b: Threads
    window: Window
    sizes: list[Value]
    fits: Value
    count: Value
    copies: Value

    @staticmethod
    def of(b: Threads, window: Window) -> _Cells:
        sizes = [b.cast(b.size(dim), int64) for dim in b.program.tensors[window.tensor].dims]
        total = b.constant(1, int64)
        for size in sizes:
            total = b.mul(total, size)
        fits = b.apply("le", total, window.cells)
        count = integers.assume(b.apply("where", fits, b.cast(total, int32), 0), 0, window.cells)
        copies = b.constant(1)
        for bit in range(1, b.target.warp_size.bit_length()):
            copies = b.apply("where", b.apply("le", count, window.cells >> bit), 1 << bit, copies)
        return _Cells(b, window, sizes, fits, count, copies)

    @property
    def identity(self) -> Value:
        return _identity(self.b, self.window.kind, self.window.dtype)

    def cell(self, element: Value, copy: Value) -> Value:
        b, warp = self.b, self.b.target.warp_size
        copy = b.apply("and", copy, b.sub(self.copies, 1))
        if not self.window.by_rows:
            return b.add(b.mul(element, self.copies), b.add(copy, warp))
        plain = b.add(element, b.mul(copy, self.count))
        row = b.apply("shr", plain, warp.bit_length() - 1)
        return b.add(b.apply("xor", plain, b.apply("and", row, _LONGEST_RUN - 1)), warp)

    def address(self, cell: Value) -> Value:
        return self.b.add(self.b.address(self.window.buffer), self.b.mul(cell, self.window.dtype.bytes))

    def each(self, count: Value, visit: Callable[[Value], object]) -> None:
        """The block's threads share the numbers below `count`."""
        b = self.b
        rounds = b.div(b.sub(b.add(count, b.count - 1), b.thread), b.count)

        def one_round(number: Value) -> None:
            visit(b.add(b.thread, b.mul(number, b.count)))

        b.loop(rounds, (), one_round)

    def update(self, access: Access, data: Value, allowed: Value) -> None:
        b, window, layout = self.b, self.window, access.layout
        pitches = [b.constant(1, int64)] * len(self.sizes)
        for dim in reversed(range(1, len(pitches))):
            pitches[dim - 1] = b.mul(pitches[dim], self.sizes[dim])
        axis = contiguous_axis(access.op, b.program.tensors[window.tensor])
        along_row = 1 if axis is None else layout.collapse([2 * (i == axis) for i in range(len(layout.axes))]).holders
        copy = b.div(b.thread, along_row) if window.by_rows else b.lane

        def make(each: Access) -> None:
            _, (base, offsets, mask) = each.place(1, strides=pitches)
            cells = self.cell(b.add(b.cast(base, int32), b.cast(offsets, int32)), copy)
            addresses = self.address(b.apply("where", mask, cells, b.lane))
            operands = [b.splat(addresses, layout.count), b.constant(True), b.cast(data, window.dtype)]
            b.op("atomic_shared", operands, kind=window.kind, buffer=window.buffer, width=1)

        with b.when(allowed):
            _whole_or_masked(access, make)

    def flush(self, element: Value) -> None:
        b, window, tensor = self.b, self.window, self.b.program.tensors[self.window.tensor]

        def gather(copy: Value, total: Value) -> list[Value]:
            address = self.address(self.cell(element, copy if window.by_rows else b.add(copy, b.lane)))
            found = b.value("load_shared", [address, b.constant(True)], total.type, buffer=window.buffer, width=1)
            return [b.apply(_COMBINING.get(window.kind, window.kind), total, found)]

        (total,) = b.loop(self.copies, [self.identity], gather)
        bits = [b.apply("bitcast", x, dtype=uint32) if x.dtype.is_float else x for x in (total, self.identity)]
        with b.when(b.apply("ne", *bits)):
            offset, rest = b.constant(0, int64), element
            for axis in reversed(range(len(self.sizes))):
                size = integers.assume(b.apply("maximum", b.cast(self.sizes[axis], int32), 1), 1)
                position, rest = (b.mod(rest, size), b.div(rest, size)) if axis else (rest, rest)
                offset = b.add(offset, b.mul(b.cast(position, int64), stride_of(b, tensor, axis)))
            operands = [b.constant(0, int64), offset, b.constant(True), b.cast(total, tensor.dtype)]
            manner: dict[str, Any] = {"kind": window.kind, "order": "relaxed", "scope": "device"}
            b.op("atomic_global", operands, [Type(tensor.dtype)], tensor=tensor.name, width=1, **manner)


@rule("window_start")
def _window_start(s: Scope, op: Op) -> None:
    b, window, warp = s.b, op.attrs["window"], s.b.target.warp_size
    cells = _Cells.of(b, window)

    def start(cell: Value) -> None:
        b.op("store_shared", [cells.address(cell), b.constant(True), cells.identity], buffer=window.buffer, width=1)

    rows = b.div(b.add(b.mul(cells.count, cells.copies), warp - 1), warp)
    cells.each(b.mul(b.add(rows, 1), warp), start)
    b.barrier()


@rule("window_flush")
def _window_flush(s: Scope, op: Op) -> None:
    cells = _Cells.of(s.b, op.attrs["window"])
    s.b.barrier()
    cells.each(cells.count, cells.flush)
