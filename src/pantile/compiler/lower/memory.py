"""Loads and stores between registers and global memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pantile.compiler.layout.blocked import contiguous_axis, gathers_along, is_aligned, longest_vector
from pantile.compiler.lower.scope import Scope, rule
from pantile.compiler.lower.shared import runs
from pantile.compiler.lower.threads import Threads, vector
from pantile.compiler.tile.masks import accessed, extents
from pantile.ir import integers
from pantile.ir.core import Op, Type, Value
from pantile.ir.dtypes import int32, int64, uint32
from pantile.ir.layout import Layout
from pantile.ir.program import ALIGNMENT, Stride, TensorParam


@rule("store")
def _store(s: Scope, op: Op, *operands: Value) -> None:
    access_of(s, op).store(operands[len(op.attrs["index"])], s.live)


@rule("prefetch")
def _prefetch(s: Scope, op: Op, *operands: Value) -> None:
    b, layout, tensor = s.b, op.attrs["layout"], s.b.program.tensors[op.attrs["tensor"]]
    load = Op("load", op.operands, op.attrs, [Value(Type.of(tensor.dtype, *layout.shape))])
    access = Access(b, load, layout, [*operands[: len(op.attrs["index"])]], lowered_extents(s, op))
    _, place = access.place(layout.run(contiguous_axis(load, tensor)), b.all(s.live, b.owns(layout)))
    b.op("prefetch_global", place, tensor=tensor.name)


@rule("to_boundary")
def _to_boundary(s: Scope, op: Op, *indices: Value) -> Value:
    tensor = s.b.program.tensors[op.attrs["tensor"]]
    return s.b.apply("and", s.b.sub(0, _phase(s.b, tensor, indices)), ALIGNMENT // tensor.dtype.bytes - 1)


def _phase(b: Threads, tensor: TensorParam, indices: Sequence[Value]) -> Value:
    """An element's offset in its tensor, modulo a vector."""
    steps = (b.mul(b.cast(index, int64), stride_of(b, tensor, dim)) for dim, index in enumerate(indices))
    return b.cast(b.apply("and", b.add(*steps), ALIGNMENT // tensor.dtype.bytes - 1), int32)


def access_of(s: Scope, op: Op) -> Access:
    layout = (op.result if op.results else accessed(op)).type.layout
    return Access(s.b, op, layout, s.onto(op.operands[: len(op.attrs["index"])], layout), lowered_extents(s, op))


def lowered_extents(s: Scope, op: Op) -> dict[int, Value]:
    return {axis: s.values[extent] for axis, extent in extents(op).items()}


def live_elements(
    b: Threads, layout: Layout, extents: Mapping[int, Value], registers: Sequence[int], *, in_runs: bool = True
) -> Value:
    """Whether each of these registers lies within the extents. Neighbours that must agree are tested `in_runs`."""
    origin, offsets = b.origin(layout), layout.offsets[list(registers)]
    tests = []
    for axis, extent in extents.items():
        run = math.gcd(layout.run(axis), integers.facts(extent).divisor) if in_runs else 1
        heads = offsets[:, axis] // run * run
        tests.append(b.apply("lt", _constants(b, heads.tolist()), b.sub(extent, origin[axis])))
    return b.all(*tests)


def stride_of(b: Threads, tensor: TensorParam, axis: int) -> Value | int:
    if (known := tensor.strides[axis]) in (Stride.ZERO, Stride.UNIT):
        return int(known is Stride.UNIT)
    return b.value("stride", (), Type(int64), tensor=tensor.name, axis=axis)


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

    def _attrs(self, width: int) -> dict[str, Any]:
        return {"tensor": self.op.attrs["tensor"], "cache": self.op.attrs.get("cache"), "width": width}

    def width(self, most: int = ALIGNMENT) -> tuple[int, Value]:
        """The most elements that one access can move, and the condition under which none straddles an edge."""
        b, tensor = self.b, self.b.program.tensors[self.op.attrs["tensor"]]
        axis = contiguous_axis(self.op, tensor)
        if axis is None or gathers_along(self.op, axis):
            return 1, b.constant(True)
        width = math.gcd(self.layout.run(axis), longest_vector(self.op, tensor), most)
        if width == 1:
            return 1, b.constant(True)
        dim = tensor.strides.index(Stride.UNIT)
        by_rows = is_aligned(tensor) or width * tensor.dtype.bytes <= tensor.grain  # or else it has been peeled
        edges = [self.indices[dim] if by_rows else _phase(b, tensor, self.indices)]
        edges = [] if self.op.attrs.get("peeled") == "anchor" else edges
        edges += [self.extents[axis]] if axis in self.extents else []
        if not self.op.attrs["index"][dim].inside:
            edges += [self.indices[dim], b.size(tensor.dims[dim])]
        unknown = [edge for edge in dict.fromkeys(edges) if not integers.is_multiple(edge, width)]
        return width, b.all(*(b.apply("eq", b.mod(edge, width), 0) for edge in unknown))

    def _is_unsigned(self, index: Value, step: int) -> bool:
        """A position that is known to fit 32 unsigned bits takes half the instructions to multiply by a stride."""
        known = integers.facts(index)
        return self.b.is_streaming and index.dtype is int32 and known.low >= 0 and 0 < step <= ALIGNMENT

    def widest(self, move: Callable[[int], list[Value]]) -> list[Value]:
        width, whole = self.width()
        return self.b.branch(whole, lambda: move(width), lambda: move(1))

    def place(
        self, width: int, allowed: Value | None = None, order: list[int] | None = None, strides: Sequence[Value] = ()
    ) -> tuple[list[int], list[Value]]:
        """The registers in the order of access, and the base, offsets and mask of the accesses.

        `strides` stand in for the tensor's own.
        """
        b, layout, tensor = self.b, self.layout, self.b.program.tensors[self.op.attrs["tensor"]]
        order = order or runs(layout, contiguous_axis(self.op, tensor) or 0, width)
        heads = order[::width]
        origin = b.origin(layout)
        base = offsets = b.constant(0, int64)
        in_runs = self.op.name != "atomic"  # ptxas takes more registers for atomics that are masked in runs
        tests = [live_elements(b, layout, self.extents, heads, in_runs=in_runs), *([allowed] if allowed else [])]
        for dim, (entry, index) in enumerate(zip(self.op.attrs["index"], self.indices, strict=True)):
            start, steps = b.cast(index, int64), b.constant(0, int64)
            if entry.kind != "gather" and width == 1 and self._is_unsigned(index, entry.step):
                own = b.mul(origin[entry.axis], entry.step) if entry.kind == "span" else b.constant(0)
                start = b.cast(b.add(b.cast(index, uint32), b.cast(own, uint32)), int64)
            elif entry.kind == "span":
                start = b.add(start, b.mul(b.cast(origin[entry.axis], int64), entry.step))
            if entry.kind == "span":
                steps = _constants(b, (layout.offsets[heads, entry.axis] * entry.step).tolist(), start)
            elif index.shape:
                own = b.take([index], heads)
                is_narrow = b.is_streaming and index.dtype is b.program.index_dtype is int32  # a negative one is masked
                start, steps = steps, b.cast(b.cast(own, uint32) if is_narrow else own, int64)
            # A store that shared this test with an earlier load would hold registers through the loops between them.
            narrow = index.shape and index.dtype is b.program.index_dtype is int32 and self.op.name != "store"
            if not entry.inside and narrow:
                size = b.size(tensor.dims[dim])  # as unsigned, a negative index is past the end
                tests.append(b.apply("lt", b.cast(b.take([index], heads), uint32), b.cast(size, uint32)))
            elif not entry.inside and "tap" in self.op.attrs and not index.shape:
                position = b.add(b.cast(start, uint32), b.cast(steps, uint32))
                tests.append(b.apply("lt", position, b.cast(b.size(tensor.dims[dim]), uint32)))
            elif not entry.inside:
                position = b.add(start, steps)
                tests += [b.apply("ge", position, 0), b.apply("lt", position, b.cast(b.size(tensor.dims[dim]), int64))]
            if strides or tensor.strides[dim] is not Stride.ZERO:
                stride = strides[dim] if strides else stride_of(b, tensor, dim)
                base, offsets = b.add(base, b.mul(start, stride)), b.add(offsets, b.mul(steps, stride))
        return order, [base, b.splat(offsets, len(heads)), b.all(*tests)]
