"""Chooses the loads that a loading warp makes ahead of time, and gives each a ring buffer.

The loading warp runs the kernel's scalar code and control flow, and nothing else. So a load qualifies when its tensor
is only read, and neither its address nor whether it happens depends on a tile. Like loads that are only joined, one
below the other, are pieces of one load: they fill one slot, as the pages of a cache do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from pantile.compiler.analysis.dependence import TILES, Dependence
from pantile.compiler.layout.coalescing import contiguous_axis
from pantile.compiler.mma.selection import Product
from pantile.compiler.pipeline import tma
from pantile.compiler.rewrite import blocks, merges_rows, nested, only_renames, users
from pantile.ir.core import Block, Op, Value
from pantile.ir.program import Program
from pantile.ir.schedule import Schedule
from pantile.ir.shared_tile import SharedTile


@dataclass(eq=False)
class Ring:
    """Slots that the loading warp fills in order. Loads that are never held at the same time share one ring."""

    tile: SharedTile
    boxes: tma.Boxes
    stages: int = 1
    read_by_threads: bool = False  # otherwise only warpgroup products read it
    held: list[tuple[int, int]] = field(default_factory=list)  # where in the program a slot is in use
    lead: Ring | None = None  # the ring, filled earlier in the same step, whose barriers serve for this one too


def views(
    value: Value, used: Mapping[Value, list[Op | Block]], order: tuple[int, ...] | None = None
) -> Iterator[tuple[Value, tuple[int, ...]]]:
    """A value and its renamings, each with the value's axis for each of its own, or with none where that is lost.

    Where all axes but the last are merged, the first stands for them.
    """
    in_order = tuple(range(len(value.shape)))
    order = in_order if order is None else order
    yield value, order
    for user in used.get(value, ()):
        if isinstance(user, Op) and merges_rows(user):
            yield from views(user.result, used, (0, order[-1]) if order == in_order else ())
        elif isinstance(user, Op) and only_renames(user):
            yield from views(user.result, used, order and tuple(order[axis] for axis in user.attrs.get("order", ())))


OperandUse = tuple[Product, int, tuple[int, ...]]
"""A product, which of its operands a tile is, and the tile's axis for each of the operand's."""


def operand_uses(load: Op, used: Mapping[Value, list[Op | Block]], products: Mapping[Op, Product]) -> list[OperandUse]:
    return [
        (products[user], side, axes)
        for view, axes in views(load.result, used)
        for user in dict.fromkeys(used[view])
        if axes and isinstance(user, Op) and user.name == "dot"
        for side in (0, 1)
        if user.operands[side] is view
    ]


def granule(uses: list[OperandUse], inner: int) -> int:
    """What a tile's panels must divide to serve all these uses."""
    return math.gcd(*(product.granule(side, axes.index(inner)) for product, side, axes in uses if inner in axes))


def serves_as(tile: SharedTile, product: Product, side: int, flipped: bool) -> bool:
    """Whether a product can read a tile where it lies, as a matrix or as the transpose of that."""
    matrix = tile.matrix()
    return matrix is not None and serves(matrix.transpose((1, 0) if flipped else (0, 1)), product, side)


def serves(tile: SharedTile, product: Product, side: int) -> bool:
    """Whether a product can read an operand that lies in shared memory in this form."""
    if product.kind != "warpgroup":
        return True
    along_k = tile.inner != side
    return tile.swizzle > 0 and (along_k or (tile.dtype.bytes == 2 and product.granule(side, side) % tile.panel == 0))


def choose(program: Program, schedule: Schedule, products: Mapping[Op, Product]) -> dict[Op, Ring]:
    dependence, used = Dependence(program), users(program.body)
    places = list(nested(program.body))
    order = {op: position for position, (op, _) in enumerate(places)}
    around_of = dict(places)
    shared_axis = next((i for i, axis in enumerate(program.grid) if axis.cluster > 1), None)
    rings: dict[Op, Ring] = {}
    stacks = {op: pieces for op, _ in places if (pieces := _pieces(op, used, around_of, program))}
    stacked = {piece for pieces in stacks.values() for piece in pieces}
    for op, around in places:
        load, *more = pieces = stacks.get(op, [op])
        if (
            load.name != "load"
            or op in stacked
            or not op.result.shape
            or program.tensors[load.attrs["tensor"]].writable
        ):
            continue
        uses = [(user, view, axes) for view, axes in views(op.result, used) for user in used[view]]
        operands = operand_uses(op, used, products)
        streamed = any(outer.attrs.get("pipelined") for outer in around) or bool(schedule.persistent and not products)
        if not (operands or streamed):
            continue
        addresses = [value for piece in pieces for value in piece.operands]
        sources = dependence.of(addresses) | dependence.control(around)
        why = "it depends on a computed tile" if TILES in sources else tma.obstacle(load, program)
        inner = contiguous_axis(load, program.tensors[load.attrs["tensor"]])
        if why or inner is None:
            if operands:
                program.notes.append((f"{load.attrs['tensor']} is loaded through registers: {why}", op.location))
            continue
        tile = SharedTile.swizzled(op.result.dtype, op.result.shape, inner, granule(operands, inner))
        if not (products and tile.swizzle):
            tile = replace(tma.unswizzled(load, inner), shape=op.result.shape)
        ranks = 1 if shared_axis is None or shared_axis in sources else program.grid[shared_axis].cluster
        boxes = tma.boxes(load, program, replace(tile, shape=load.result.shape), 1 if more else ranks)
        if boxes is None:
            continue
        if more:
            op.name, op.operands, op.attrs = "load", addresses, {**load.attrs, "pieces": len(pieces)}

        last = max(_end(user, len(around), order, around_of) for user, _, _ in uses)
        free = (r for r in rings.values() if (r.tile, r.boxes) == (tile, boxes) and r.held[-1][1] < order[op])
        rings[op] = ring = Ring(tile, boxes) if schedule.lockstep else next(free, None) or Ring(tile, boxes)
        ring.held.append((order[op], last))
        ring.stages = max(ring.stages, (schedule.stages or 1) if streamed else 1)
        direct = sum(p.kind == "warpgroup" and serves_as(tile, p, side, axes[0] > 0) for p, side, axes in operands)
        ring.read_by_threads |= direct < sum(not only_renames(user) for user, _, _ in uses)
    if schedule.lockstep:
        _join(program, rings)
    return rings


def _pieces(
    op: Op, used: Mapping[Value, list[Op | Block]], around: Mapping[Op, tuple[Op, ...]], program: Program
) -> list[Op]:
    """The loads that a concatenation is made of, if the copy engine can put them together. Each is whole swizzles."""
    if op.name != "concatenate" or op.attrs["axis"] != 0 or len(op.result.shape) != 2:
        return []
    loads = [
        x.op for x in op.operands if x.op and x.op.name == "load" and used[x] == [op] and around[x.op] == around[op]
    ]
    if len(loads) < len(op.operands):
        return []
    first = loads[0]
    alike = all((each.attrs, each.result.shape) == (first.attrs, first.result.shape) for each in loads)
    by_rows = contiguous_axis(first, program.tensors[first.attrs["tensor"]]) == 1 and first.result.shape[0] % 8 == 0
    return loads if alike and by_rows and not any(tma.obstacle(each, program) for each in loads) else []


def _join(program: Program, rings: Mapping[Op, Ring]) -> None:
    """The first ring of a block leads those others that the same blocks of a cluster fill.

    It leads none past a loop or a branch with rings of its own. The loading warp can be held up in there until the
    computing warps arrive, while they wait for the whole group.
    """
    for block in blocks(program.body):
        leads: dict[bool, Ring] = {}
        for op in block.ops:
            if any(inner in rings for each in op.blocks for inner in each.walk()):
                leads = {}
            if (ring := rings.get(op)) is None:
                continue
            lead = leads.setdefault(ring.boxes.rank_step is None, ring)
            if lead is not ring and lead.stages == ring.stages:
                ring.lead = lead
                lead.read_by_threads |= ring.read_by_threads


def _end(user: Op | Block, depth: int, order: Mapping[Op, int], around: Mapping[Op, tuple[Op, ...]]) -> int:
    """The position by which a use is over, counting a whole loop or branch that the load is outside of."""
    if isinstance(user, Block):
        user = next(op for op in order if user in op.blocks)
    op = (*around[user], user)[min(depth, len(around[user]))]
    return order[op] + sum(1 for block in op.blocks for _ in block.walk())
