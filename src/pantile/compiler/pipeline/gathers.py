"""Gathered rows that are copied ahead with cp.async, and the tiles of indices that address them.

The threads that copy compute their own indices, in the layout of the copy, and load them a step before they need them.
Where the chip has mbarriers those threads are a producer warpgroup, and the ring is then a queue like a TMA ring.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Container
from dataclasses import replace

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.analysis.views import Users
from pantile.compiler.layout.blocked import blocked, contiguous_axis, gathers_along, is_aligned
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop
from pantile.compiler.pipeline.prefetch import prefetch
from pantile.compiler.tile.masks import extents
from pantile.ir import integers, limits
from pantile.ir.core import Block, Op, Value
from pantile.ir.flow import closure
from pantile.ir.layout import Layout
from pantile.ir.ops import OPS
from pantile.ir.program import Program, Stride
from pantile.ir.rewrite import insert_at_definitions, slice_for
from pantile.ir.scheduled import WARPGROUP, Vectors
from pantile.ir.scheduled.layout_rules import operand_layouts
from pantile.targets.instructions import ThreadCopy

_ADDRESSING = ("load", "iota", "broadcast", "mask", "reshape", "transpose")
_LINE = 128  # bytes of a row that neighbouring lanes copy. The fewer lanes share a row, the more indices each needs


def copy_width(op: Op, program: Program, inner: int, copy: ThreadCopy) -> int:
    """The most elements of a load that one copy can move, such that none straddles the edge of what it reads."""
    tensor, index = program.tensors[op.attrs["tensor"]], op.attrs["index"]
    if gathers_along(op, inner):
        return 1
    dim, cut = tensor.strides.index(Stride.UNIT), extents(op)
    edges = [integers.facts(value).divisor for value in (op.operands[dim], *([cut[inner]] if inner in cut else []))]
    end = 0 if index[dim].inside else program.dims[tensor.dims[dim]]
    return math.gcd(max(copy.sizes) // tensor.dtype.bytes, end, *edges)


def by_producer(op: Op, program: Program, options: Options, dependence: Dependence) -> Vectors | None:
    """How a producer warpgroup would copy a load, if it is of gathered rows whose indices the producer can know."""
    tensor, copy = program.tensors[op.attrs["tensor"]], options.target.cp_async
    inner = contiguous_axis(op, tensor)
    if not copy or inner is None or not is_aligned(tensor) or options.threads + WARPGROUP > limits.THREADS:
        return None
    if not any(x.shape for x in op.operands) or gathers_along(op, inner):
        return None
    width = copy_width(op, program, inner, copy)
    lanes = _LINE // (width * tensor.dtype.bytes) if op.result.type.count >= 16 * op.result.shape[inner] else 0
    layout = blocked(op.result.shape, WARPGROUP, options.target.warp_size, inner, width, lanes)
    width = math.gcd(layout.run(inner), width)
    if width * tensor.dtype.bytes not in copy.sizes or layout.count // width > limits.ELEMENTS:
        return None
    return Vectors(layout, width, producers=WARPGROUP) if can_address(op, layout, program, dependence) else None


def can_address(op: Op, layout: Layout, program: Program, dependence: Dependence) -> bool:
    """Whether a producer can compute a load's indices in this layout."""
    return _Indices(program, dependence.on_tiles).operands(op, layout) is not None


def only_addresses(gathers: Collection[Op], used: Users) -> set[Op]:
    """The ops whose tiles serve only as the indices of these gathers."""
    found = closure(gathers, lambda op: (x.op for x in op.operands if x.shape and x.op)) - {*gathers}
    while shared := {op for op in found if any(user not in found and user not in gathers for user in used[op.result])}:
        found -= shared
    return found


def give_own_indices(program: Program, gathers: Collection[Op]) -> None:
    """Makes each gather's indices again in the layout of its ring's copy, where that can be done."""
    indices = _Indices(program, ())
    for op in gathers:
        op.operands = indices.operands(op, op.attrs["ring"].copy.layout) or op.operands
    insert_at_definitions(program.body, indices.made)


def prefetch_indices(loop: Loop) -> None:
    """Loads a step early the tiles of indices that the loop's copies take."""
    operands = [x for op in loop.body.ops if op.name == "async_copy" for x in op.operands if x.shape]
    feeding = {*Block(ops=slice_for(loop.body, operands)).walk()}
    if any(op.name == "load" and op.result.shape for op in feeding):
        loads = [op for op in loop.early_loads(Dependence(loop.program)) if op in feeding]
        prefetch(loop, [op.result for op in loads])


class _Indices:
    """Tiles of indices in other layouts. `made` has the ops for each, which belong after its definition."""

    def __init__(self, program: Program, unknown: Container[Value]) -> None:
        self.program, self.unknown = program, unknown
        self.made: dict[Value, list[Op]] = defaultdict(list)
        self.known: dict[tuple[Value, Layout], Value | None] = {}

    def operands(self, op: Op, layout: Layout) -> list[Value] | None:
        """Those with which an op would give its result in a layout. None unless all are only addresses."""
        result = Value(replace(op.result.type, layout=layout, storage=None))
        wanted = operand_layouts(Op(op.name, op.operands, op.attrs, [result]))
        found = [self.get(x, each) for x, each in zip(op.operands, wanted, strict=True)]
        return None if None in found else [x for x in found if x]

    def get(self, value: Value, layout: Layout | None) -> Value | None:
        if not value.shape:
            return None if value in self.unknown else value
        if layout is None:
            return None
        if (value, layout) not in self.known:
            self.known[value, layout] = self.remake(value, layout)
        return self.known[value, layout]

    def remake(self, value: Value, layout: Layout) -> Value | None:
        op = value.op
        if op is None or not (op.name in _ADDRESSING or OPS[op.name].elementwise) or "pieces" in op.attrs:
            return None
        if op.name == "load" and self.program.tensors[op.attrs["tensor"]].writable:
            return None
        if (operands := self.operands(op, layout)) is None:
            return None
        again = Op(op.name, operands, {name: x for name, x in op.attrs.items() if name != "ring"}, location=op.location)
        again.results = [Value(replace(value.type, layout=layout, storage=None), again, value.facts, value.name)]
        self.made[value].append(again)
        return again.result
