"""Tile ops that compute in registers, each lowered for the layout that its result is wanted in."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from pantile.compiler.layout.coalescing import free_conversion
from pantile.compiler.lower import reduce, shared
from pantile.compiler.lower.memory import live_elements
from pantile.compiler.lower.threads import Threads, vector
from pantile.compiler.tile.masks import extents
from pantile.ir.core import Op, Value
from pantile.ir.layout import SCALAR, Layout
from pantile.ir.ops import OPS

_BRANCH_FROM = 16  # elements in a thread above which a mask is skipped by a branch when the tile is whole
_SKIPS = {"mul": (1, 128), "sub": (0, 32)}  # the operand that changes nothing, and the elements from which to skip it


def _seldom(op: Op, layout: Layout) -> Value | None:
    """The c of `x * where(c, y, 1.0)` or `x - where(c, y, 0.0)`, if a thread has much of x and little of c."""
    choice = op.operands[-1].op
    if op.name not in _SKIPS or choice is None or choice.name != "where" or not choice.result.dtype.is_float:
        return None
    (neutral, least), (condition, _, otherwise) = _SKIPS[op.name], choice.operands
    few = bool(condition.shape) and layout.collapse(choice.result.shape).count <= 4
    whole = op.operands[0].shape == op.result.shape
    return condition if few and whole and layout.count >= least and otherwise.constant == neutral else None


class Tiles:
    """`get(value, layout)` gives an operand's registers."""

    def __init__(self, b: Threads, get: Callable[[Value, Layout], Value], layouts: Mapping[Value, Layout]) -> None:
        self.b, self.get, self.layouts = b, get, layouts

    def compute(self, op: Op, layout: Layout) -> Value:
        if OPS[op.name].elementwise:
            operands = [self.onto(value, layout) for value in op.operands]
            if (condition := _seldom(op, layout)) is not None:
                return self._unless_idle(op, operands, self.get(condition, layout.collapse(condition.shape)))
            return self.b.splat(self.b.apply(op.name, *operands, dtype=op.result.dtype), layout.count)
        result: Value = getattr(self, f"_{op.name}")(op, layout)
        return result

    def _unless_idle(self, op: Op, operands: list[Value], own: Value) -> Value:
        """A thread whose `own` conditions are all false goes round the arithmetic."""
        b = self.b
        idle = b.all(*(b.apply("not", b.take([own], [i])) for i in range(own.type.count)))
        return b.branch(idle, lambda: operands[:1], lambda: [b.apply(op.name, *operands)])[0]

    def onto(self, value: Value, layout: Layout) -> Value:
        """A broadcast operand: a scalar, or a register for each of the layout's."""
        if not value.shape:
            return self.get(value, SCALAR)
        own = layout.collapse(value.shape)
        data = self.get(value, own)
        if own.count == 1:
            return data
        return self.b.take([data], own.registers_at(layout.offsets * (np.array(value.shape) > 1)) or ())

    def _iota(self, op: Op, layout: Layout) -> Value:
        return self.b.add(self.b.origin(layout)[0], self.b.constant(layout.offsets[:, 0]))

    def _broadcast(self, op: Op, layout: Layout) -> Value:
        return self.b.splat(self.onto(op.operands[0], layout), layout.count)

    def _transpose(self, op: Op, layout: Layout) -> Value:
        return self.get(op.operands[0], layout.transpose(np.argsort(op.attrs["order"]).tolist()))

    def _reshape(self, op: Op, layout: Layout) -> Value:
        (x,) = op.operands
        source = layout.reshape(x.shape)
        if source is not None:
            return self.get(x, source)
        self.b.note("a reshape goes through shared memory")
        flat = [each.reshape((x.type.count,)) for each in (self.layouts[x], layout)]
        assert flat[0] and flat[1]
        return shared.exchange(self.b, self.get(x, self.layouts[x]), flat[0], flat[1])

    def _reinterpret(self, op: Op, layout: Layout) -> Value:
        (x,), dtype = op.operands, op.result.dtype
        source = layout.regroup(x.shape[-1]) or self.layouts[x]
        made = source.regroup(layout.shape[-1])
        assert made is not None
        data = self.b.value("repack", [self.get(x, source)], vector(dtype, made.count))
        return shared.convert(self.b, data, made, layout)

    def _slice(self, op: Op, layout: Layout) -> Value:
        (x,), source = op.operands, self.layouts[op.operands[0]]
        start = np.eye(len(x.shape), dtype=np.int64)[op.attrs["axis"]] * op.attrs["start"]
        picks = self._within(source, layout, start)
        if picks is not None:
            return self.b.take([self.get(x, source)], picks)
        self.b.note("a slice goes through shared memory")
        home = shared.home_for(self.b, x.dtype, x.shape, source, layout)
        shared.write(self.b, home, self.get(x, source), source)
        return shared.read(self.b, home, layout, start.tolist())

    def _concatenate(self, op: Op, layout: Layout) -> Value:
        axis = op.attrs["axis"]
        ends = np.cumsum([0, *(x.shape[axis] for x in op.operands)])
        starts = [np.eye(len(layout.axes), dtype=np.int64)[axis] * end for end in ends[:-1]]
        parts = [layout.resize(axis, x.shape[axis]) for x in op.operands]
        picks = [part and self._within(layout, part, start) for part, start in zip(parts, starts, strict=True)]
        if all(picks):
            pieces = [self.get(x, part) for x, part in zip(op.operands, parts, strict=True) if part]
            return self.b.take(pieces, np.argsort(np.concatenate([pick for pick in picks if pick])).tolist())
        self.b.note("a concatenation goes through shared memory")
        pieces = [self.get(x, self.layouts[x]) for x in op.operands]
        home = shared.home_for(self.b, op.result.dtype, op.result.shape, layout)
        for x, piece, start in zip(op.operands, pieces, starts, strict=True):
            shared.write(self.b, home, piece, self.layouts[x], start.tolist())
        return shared.read(self.b, home, layout)

    def _within(self, whole: Layout, part: Layout, start: np.ndarray) -> list[int] | None:
        """The registers of `whole` that hold `part`, placed at `start`, if each thread has its own already."""
        same = np.array_equal(whole.origins(self.b.count), part.origins(self.b.count))
        return whole.registers_at(part.offsets + start) if same else None

    def _mask(self, op: Op, layout: Layout) -> Value:
        b = self.b
        x, other = self.get(op.operands[0], layout), self.onto(op.operands[1], layout)
        cut = {axis: self.get(extent, SCALAR) for axis, extent in extents(op).items()}

        def masked() -> list[Value]:
            return [b.apply("where", live_elements(b, layout, cut, range(layout.count)), x, other)]

        if layout.count <= _BRANCH_FROM:
            return masked()[0]
        whole = b.all(*(b.apply("ge", extent, layout.shape[axis]) for axis, extent in cut.items()))
        return b.branch(whole, lambda: [x], masked)[0]

    def _reduce(self, op: Op, layout: Layout) -> Value:
        source = self.layouts[op.operands[0]]
        data, natural = reduce.reduce(
            self.b, op.attrs["kind"], self.get(op.operands[0], source), source, op.attrs["axis"]
        )
        picks = free_conversion(natural, layout, self.b.count)
        return shared.convert(self.b, data, natural, layout) if picks is None else self.b.take([data], picks)

    def _scan(self, op: Op, layout: Layout) -> Value:
        data = self.get(op.operands[0], layout)
        return reduce.scan(self.b, op.attrs["kind"], data, layout, op.attrs["axis"], bool(op.attrs.get("reverse")))
