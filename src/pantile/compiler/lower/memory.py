"""Loads, stores and atomics between registers and global memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pantile.compiler.layout.blocked import contiguous_axis, gathers_along, is_aligned
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import runs
from pantile.compiler.lower.threads import Threads, vector
from pantile.compiler.tile.masks import accessed, extents
from pantile.ir import integers
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import int64
from pantile.ir.layout import Layout
from pantile.ir.program import ALIGNMENT, Stride


@rule("load")
def _load(s: Scope, op: Op, *_: Value) -> Value:
    return _access(s, op).load()


@rule("store")
def _store(s: Scope, op: Op, *operands: Value) -> None:
    _access(s, op).store(operands[len(op.attrs["index"])], s.live)


@rule("atomic")
def _atomic(s: Scope, op: Op, *_: Value) -> Value:
    """One thread's release or acquire stands for the whole program's."""
    b, layout = s.b, op.result.type.layout
    given = op.operands[len(op.attrs["index"]) : len(op.operands) - len(op.attrs["cut"])]
    data, access = [b.splat(x, layout.count) for x in s.onto(given, layout)], _access(s, op)
    if op.attrs["order"] in ("release", "acq_rel"):
        b.barrier()
    old = access.atomic(data, s.live)
    if op.attrs["order"] in ("acquire", "acq_rel"):
        b.barrier()
    return old


def _access(s: Scope, op: Op) -> Access:
    layout = (op.result if op.results else accessed(op)).type.layout
    return Access(s.b, op, layout, s.onto(op.operands[: len(op.attrs["index"])], layout), lowered_extents(s, op))


def lowered_extents(s: Scope, op: Op) -> dict[int, Value]:
    return {axis: s.values[extent] for axis, extent in extents(op).items()}


def live_elements(b: Threads, layout: Layout, extents: Mapping[int, Value], registers: Sequence[int]) -> Value:
    """Whether each of these registers lies within the extents."""
    origin, offsets = b.origin(layout), layout.offsets[list(registers)]
    tests = [b.apply("lt", _constants(b, offsets[:, a].tolist()), b.sub(e, origin[a])) for a, e in extents.items()]
    return b.all(*tests)


def _constants(b: Threads, numbers: list[int], like: Value | None = None) -> Value:
    return b.constant(numbers if len(set(numbers)) > 1 else numbers[0], like.dtype if like else None)


@dataclass
class Access:
    """A memory op's place in a tensor. `indices` are scalars, or for a gather vectors in `layout`."""

    b: Threads
    op: Op
    layout: Layout
    indices: list[Value]
    extents: dict[int, Value]

    def load(self) -> Value:
        dtype = self.op.result.dtype

        def move(width: int) -> list[Value]:
            order, place = self.place(width)
            data = self.b.value("load_global", place, vector(dtype, len(order)), **self._attrs(width))
            return [self.b.take([data], sorted(range(len(order)), key=order.__getitem__))]

        return self.widest(move)[0]

    def store(self, data: Value, allowed: Value) -> None:
        def move(width: int) -> list[Value]:
            order, place = self.place(width, self.b.all(allowed, self.b.owns(self.layout)))
            self.b.op("store_global", [*place, self.b.take([data], order)], **self._attrs(width))
            return []

        self.widest(move)

    def atomic(self, data: list[Value], allowed: Value) -> Value:
        """The old values, in the threads that own them. A whole tile goes without masks, which cost atomics dearly."""
        b, unmasked = self.b, replace(self, extents={})
        whole = b.all(*(b.apply("ge", extent, self.layout.shape[axis]) for axis, extent in self.extents.items()))
        return b.branch(whole, lambda: [unmasked._atomic(data, allowed)], lambda: [self._atomic(data, allowed)])[0]

    def _atomic(self, data: list[Value], allowed: Value) -> Value:
        b, layout = self.b, self.layout
        axis = contiguous_axis(self.op, b.program.tensors[self.op.attrs["tensor"]])
        order = list(range(layout.count))
        if axis is not None:  # ptxas branches round masked atomics, once for a run with one mask
            order.sort(key=lambda register: np.delete(layout.offsets[register], axis).tolist())
        _, place = self.place(1, b.all(allowed, b.owns(layout)), order)
        attrs = {name: self.op.attrs[name] for name in ("tensor", "kind", "order", "scope")}
        old = b.value("atomic_global", [*place, *(b.take([x], order) for x in data)], data[0].type, width=1, **attrs)
        return b.take([old], np.argsort(order).tolist())

    def _attrs(self, width: int) -> dict[str, Any]:
        return {"tensor": self.op.attrs["tensor"], "cache": self.op.attrs.get("cache"), "width": width}

    def width(self) -> tuple[int, Value]:
        """The most elements that one access can move, and the condition under which none straddles an edge."""
        b, tensor = self.b, self.b.program.tensors[self.op.attrs["tensor"]]
        axis = contiguous_axis(self.op, tensor)
        if axis is None or not is_aligned(tensor) or gathers_along(self.op, axis):
            return 1, b.constant(True)
        width = math.gcd(self.layout.run(axis), ALIGNMENT // tensor.dtype.bytes)
        dim = tensor.strides.index(Stride.UNIT)
        edges = [self.indices[dim], *([self.extents[axis]] if axis in self.extents else [])]
        edges += [] if self.op.attrs["index"][dim].inside else [b.size(tensor.dims[dim])]
        unknown = [edge for edge in edges if not integers.is_multiple(edge, width)]
        return width, b.all(*(b.apply("eq", b.mod(edge, width), 0) for edge in unknown))

    def widest(self, move: Callable[[int], list[Value]]) -> list[Value]:
        width, whole = self.width()
        return self.b.branch(whole, lambda: move(width), lambda: move(1))

    def place(
        self, width: int, allowed: Value | None = None, order: list[int] | None = None
    ) -> tuple[list[int], list[Value]]:
        """The registers in the order of access, and the base, offsets and mask of the accesses."""
        b, layout, tensor = self.b, self.layout, self.b.program.tensors[self.op.attrs["tensor"]]
        order = order or runs(layout, contiguous_axis(self.op, tensor) or 0, width)
        heads = order[::width]
        origin = b.origin(layout)
        base = offsets = b.constant(0, int64)
        tests = [live_elements(b, layout, self.extents, heads), *([allowed] if allowed else [])]
        for dim, (entry, index) in enumerate(zip(self.op.attrs["index"], self.indices, strict=True)):
            start, steps = b.cast(index, int64), b.constant(0, int64)
            if entry.kind == "span":
                start = b.add(start, b.mul(b.cast(origin[entry.axis], int64), entry.step))
                steps = _constants(b, (layout.offsets[heads, entry.axis] * entry.step).tolist(), start)
            elif index.shape:
                start, steps = steps, b.cast(b.take([index], heads), int64)
            if not entry.inside:
                position = b.add(start, steps)
                tests += [b.apply("ge", position, 0), b.apply("lt", position, b.cast(b.size(tensor.dims[dim]), int64))]
            if tensor.strides[dim] is not Stride.ZERO:
                unit = tensor.strides[dim] is Stride.UNIT
                stride = 1 if unit else b.value("stride", (), Type(int64), tensor=tensor.name, axis=dim)
                base, offsets = b.add(base, b.mul(start, stride)), b.add(offsets, b.mul(steps, stride))
        return order, [base, b.splat(offsets, len(heads)), b.all(*tests)]
