"""Gives each tile a layout.

Anchors are taken in order of priority: dots, their register operands, memory ops from the largest down, then whatever
is left. Each anchor's layout spreads to every tile that can share it for nothing. Where two meet, a later pass
converts. Tiles that can be rematerialised in any layout pass nothing on. A vector that meets both the rows and the
columns of a matrix is computed in the layout that gives a thread fewer elements.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from pantile.compiler.analysis.views import rematerialisable
from pantile.compiler.layout.along import sorted_layout
from pantile.compiler.layout.blocked import blocked, coalesced, contiguous_axis, is_aligned
from pantile.compiler.options import Options
from pantile.compiler.tile.masks import accessed
from pantile.ir import limits
from pantile.ir.core import Op, Value
from pantile.ir.errors import CompileError
from pantile.ir.flow import carried, closure
from pantile.ir.layout import Layout
from pantile.ir.ops import OPS, along
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import ALIGNMENT, Program, Stride
from pantile.ir.rewrite import blocks, users

Rule = Callable[[Layout], Layout | None]

_SECTOR = 32  # bytes that memory moves at least
_SHORT_ROW = 128  # elements

_IN_OWN_LAYOUT = ("reduce", *along.NAMES)  # ops that take even a rematerialisable operand as it lies


def assign_layouts(program: Program, options: Options) -> bool:
    free = rematerialisable(program)
    for value, layout in _solve(program, free, options.threads, options.target.warp_size).items():
        if value.shape:
            value.type = replace(value.type, layout=layout)
    for op in program.body.walk():
        for value in (*op.results, *op.operands):
            is_held = value not in free or op.name in ("store", *_IN_OWN_LAYOUT)
            if is_held and value.type.layout.count > limits.ELEMENTS:
                raise CompileError(
                    f"a {list(value.shape)} tile gives each thread {value.type.layout.count} elements, and the limit "
                    f"is {limits.ELEMENTS}: use smaller tiles or more warps, or step over the dimension",
                    op.location,
                )
    return True


def _solve(program: Program, free: Collection[Value], count: int, warp: int) -> dict[Value, Layout]:
    edges: dict[Value, list[tuple[Value, Rule]]] = defaultdict(list)
    for op in program.body.walk():
        for source, target, rule in _edges(op):
            passes_on = source not in free or op.name in _IN_OWN_LAYOUT
            if source.shape and target.shape and passes_on and target not in free:
                edges[source].append((target, rule))
    layouts: dict[Value, Layout] = {}
    used, turns = users(program.body), itertools.count()

    def anchor(seeds: Mapping[Value, Layout]) -> None:
        pending: list[tuple[int, int, Value]] = []

        def give(value: Value, layout: Layout) -> None:
            is_vector = value.type.count == max(value.shape, default=1)
            layouts[value] = layout
            heapq.heappush(pending, (layout.count * is_vector, next(turns), value))

        for value in [value for value in seeds if value not in layouts]:
            give(value, seeds[value])
        while pending:
            *_, source = heapq.heappop(pending)
            for target, rule in edges[source]:
                if target not in layouts and (layout := rule(layouts[source])) is not None:
                    give(target, layout)

    dots = {op: op.attrs["mma"] for op in program.body.walk() if op.name in DOTS}
    anchor({op.result: mma.c for op, mma in dots.items()})
    for op, mma in dots.items():
        if mma.a_whole and op.operands[0] not in free and not _is_loaded(op.operands[0], edges):
            anchor({op.operands[0]: mma.a_whole})
    memory = [op for op in program.body.walk() if op.name in ("load", "store", "atomic")]
    for op in sorted(memory, key=_priority):
        layout = coalesced(op, program.tensors[op.attrs["tensor"]], count, warp, _longest_run(op, program))
        if op.name == "load":
            layout = _for_short_rows(op, layout, program, count, warp)
        if (op.name == "store" and accessed(op) in free) or _is_gather(op):  # it can be made wherever its indices are
            layout = next((layouts[x] for x in op.operands if x in layouts and x.shape == layout.shape), layout)
        anchor(dict.fromkeys((accessed(op), *op.results), layout))
        if op.name == "load" and op.result in free:  # it lies in shared memory, and is best read along its rows there
            readers = [user for user in used[op.result] if isinstance(user, Op) and OPS[user.name].elementwise]
            anchor({user.result: layout for user in readers if user.result.shape == op.result.shape})
            anchor({x: layout.collapse(x.shape) for x in op.operands if x.shape and x not in free})  # a gather's
    rest = [v for block in blocks(program.body) for v in (*block.params, *(r for op in block.ops for r in op.results))]
    for value in sorted((value for value in rest if value.shape), key=lambda value: -value.type.count):
        if value not in layouts:
            anchor({value: blocked(value.shape, count, warp, vector=16 // value.dtype.bytes)})
    for loop in (op for op in program.body.walk() if op.blocks and op.name != "if"):
        for result, param, *_ in carried(loop):  # they are the same registers, though two anchors may have met here
            layouts.update({result: layouts[param]} if param.shape else {})
    return layouts


def _longest_run(access: Op, program: Program) -> int:
    """One store's worth, where stores are strided, or wider and most of the traffic.

    With more, each of a warp's stores would write only a little of every sector.
    """
    tile, ops = accessed(access), list(program.body.walk())
    if any(op.name in DOTS for op in ops):
        return ALIGNMENT
    alike = [op for op in ops if op.name in ("load", "store") and accessed(op).shape == tile.shape]
    stores = [(op, program.tensors[op.attrs["tensor"]]) for op in alike if op.name == "store"]
    steps = (zip(op.attrs["index"], tensor.strides, strict=True) for op, tensor in stores)
    if any(entry.step > 1 and stride is Stride.UNIT for each in steps for entry, stride in each):
        return 1
    in_vectors = (x.dtype.bytes for op, x in stores if is_aligned(x) and contiguous_axis(op, x) is not None)
    wider = [size for size in in_vectors if size > tile.dtype.bytes]
    return ALIGNMENT // max(wider) if 2 * sum(wider) > sum(accessed(op).dtype.bytes for op in alike) else ALIGNMENT


def _for_short_rows(load: Op, layout: Layout, program: Program, count: int, warp: int) -> Layout:
    """Short rows that are loaded singly and then reduced get a sector's worth of lanes each, to save shuffles."""
    tile, axis = load.result, contiguous_axis(load, program.tensors[load.attrs["tensor"]])
    if axis is None or tile.shape[axis] > _SHORT_ROW or is_aligned(program.tensors[load.attrs["tensor"]]):
        return layout
    reduced = (op.operands[0].shape for op in program.body.walk() if op.name == "reduce" and op.attrs["axis"] == axis)
    narrower = blocked(tile.shape, count, warp, axis, widest=_SECTOR // tile.dtype.bytes)
    return narrower if narrower.count <= layout.count and tile.shape in reduced else layout


def _priority(op: Op) -> tuple[int, int, int, bool]:
    """Of accesses of one size, a global atomic pays most for each sector it touches, and a privatized one least.

    A gather goes before indices as wide as itself, so that neighbouring lanes have neighbouring ones.
    """
    rank, tile = 1 if op.name != "atomic" else 2 if "window" in op.attrs else 0, accessed(op)
    return -tile.type.count, rank, tile.dtype.bytes, not _is_gather(op)


def _is_gather(op: Op) -> bool:
    """Whether it loads each element by an index of its own."""
    return op.name == "load" and any(x.shape and x.shape == op.result.shape for x in op.operands)


def _is_loaded(value: Value, edges: Mapping[Value, list[tuple[Value, Rule]]]) -> bool:
    """Whether a tile would share its layout with one that comes straight from global memory."""
    alike = closure([value], lambda x: (other for other, _ in edges[x] if other.type.count == value.type.count))
    return any(x.op is not None and x.op.name == "load" for x in alike)


def _edges(op: Op) -> list[tuple[Value, Value, Rule]]:
    def both(a: Value, b: Value) -> list[tuple[Value, Value, Rule]]:
        """b has a's shape, or broadcasts onto it."""
        down: Rule = partial(Layout.collapse, shape=b.shape)
        return [(a, b, down), (b, a, down)] if a.shape == b.shape else [(a, b, down)]

    def reshaped(rule: Callable[[Layout, Value], Layout | None]) -> list[tuple[Value, Value, Rule]]:
        pairs = [pair for x in op.operands for pair in ((x, op.result), (op.result, x))]
        return [(source, target, partial(rule, to=target)) for source, target in pairs]  # type: ignore[call-arg]

    if op.blocks:
        return [edge for group in carried(op) for value in group[1:] for edge in both(group[0], value)]
    match op.name:
        case "reduce":
            return both(op.operands[0], op.result)[:1]
        case "associative_reduce":
            first, *others = along.members(op)
            totals = [both(x, result)[0] for x in (first, *others) for result in op.results]
            return [*totals, *(edge for x in others for edge in both(first, x))]
        case "sort":
            rule = partial(sorted_layout, axis=op.attrs["axis"], kept=op.results[0].shape[op.attrs["axis"]])
            return [(op.operands[0], result, rule) for result in op.results]
        case "take_along_axis":
            return both(op.result, op.operands[1])
        case "scatter_add":
            return both(*op.operands)
        case "dot" | "batched_dot":
            return [edge for acc in op.operands[2:] for edge in both(op.result, acc)]
        case "store":
            return [edge for value in op.operands for edge in both(accessed(op), value)[:1]]
        case "load":
            return [edge for value in op.operands for edge in both(op.result, value)[:1]]
        case "transpose":
            order = op.attrs["order"]
            back = [order.index(axis) for axis in range(len(order))]
            (x,) = op.operands
            return [(x, op.result, lambda a: a.transpose(order)), (op.result, x, lambda a: a.transpose(back))]
        case "reshape":
            return reshaped(lambda layout, to: layout.reshape(to.shape))
        case "reinterpret":
            return reshaped(lambda layout, to: layout.regroup(to.shape[-1]))
        case "slice" | "concatenate":
            return reshaped(lambda layout, to: layout.resize(op.attrs["axis"], to.shape[op.attrs["axis"]]))
    return [edge for result in op.results for value in op.operands for edge in both(result, value)]
