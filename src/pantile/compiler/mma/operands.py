"""Puts in shared memory each operand of a `dot` that its instruction cannot take from where it is.

Afterwards an operand is a `matrix_view` of a ring's slot or of a copy, or else is to be taken from registers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from pantile.compiler.analysis.views import Users, merges_rows, rematerialisable, untransposed, views
from pantile.compiler.layout import swizzles
from pantile.compiler.layout.blocked import free_conversion, warp_reach
from pantile.compiler.options import Options
from pantile.ir.core import Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, insert_at_definitions, like
from pantile.ir.scheduled import Mma, Storage
from pantile.ir.shared_tile import SharedTile

OperandUse = tuple[Mma, int, tuple[int, ...]]
"""An MMA, which of its operands a tile is, and the tile's axis for each of the operand's."""


def operand_uses(tile: Value, used: Users) -> list[OperandUse]:
    return [
        (user.attrs["mma"], side, axes)
        for view, axes in views(tile, used)
        for user in dict.fromkeys(used[view])
        if axes and isinstance(user, Op) and user.name == "dot"
        for side in (0, 1)
        if user.operands[side] is view
    ]


def granule(uses: list[OperandUse], inner: int) -> int:
    """What a tile's panels must divide to serve all these uses."""
    return math.gcd(*(mma.granule(side, axes.index(inner)) for mma, side, axes in uses if inner in axes))


def as_operand(tile: SharedTile, mma: Mma, side: int, transposed: bool) -> SharedTile | None:
    """The tile as a matrix, or as the transpose of that, if the MMA can read it so."""
    matrix = tile.matrix()
    matrix = matrix and matrix.transpose((1, 0) if transposed else (0, 1))
    return matrix if matrix and mma.reads(matrix, side) else None


def place_operands(program: Program, options: Options) -> bool:
    dots, target = [op for op in program.body.walk() if op.name == "dot"], options.target
    if not dots:
        return False
    free = rematerialisable(program)
    copies: dict[Value, list[Op]] = defaultdict(list)
    uses: dict[Value, list[swizzles.Use]] = {}
    sources: dict[tuple[Op, int], tuple[Value, bool]] = {}

    def serves(x: Value, mma: Mma, side: int, transposed: bool) -> bool:
        return bool(x.type.storage and as_operand(x.type.storage.tile, mma, side, transposed))

    for op, side in ((op, side) for op in dots for side in (0, 1)):
        mma, value = op.attrs["mma"], op.operands[side]
        root, transposed = untransposed(value)
        order = (1, 0) if transposed else (0, 1)
        loaded = root.op.operands[0] if root.op and merges_rows(root.op) else root
        if serves(loaded, mma, side, transposed):
            sources[op, side] = loaded, transposed
            continue
        whole = mma.a_whole if side == 0 else None
        if whole and (value in free or free_conversion(value.type.layout, whole, options.threads) is not None):
            continue
        copy = next((each.result for each in copies[root] if serves(each.result, mma, side, transposed)), None)
        if copy is None:
            tile = form(value, root.type.layout.transpose(order), mma, side, target.warp_size).transpose(order)
            copy = like(root, storage=swizzles.scratch(root.name or "operand", tile))
            copy.op = Op("write_shared", [root], {}, [copy], location=op.location)
            copies[root].append(copy.op)
            uses[copy] = [swizzles.Use(root.type.layout, reading=False)]
        if fragment := (mma.a, mma.b)[side]:
            uses[copy].append(swizzles.Use(fragment.transpose(order), reading=True))
        sources[op, side] = copy, transposed
    for copy, own in uses.items():
        storage = copy.type.storage
        assert storage is not None
        copy.type = replace(copy.type, storage=replace(storage, tile=swizzles.improve(storage.tile, own, target)))
    insert_at_definitions(program.body, copies)
    b = Rewriter(program)
    for op in b.before_each(program.body, ["dot"]):
        for side in (side for side in (0, 1) if (op, side) in sources):
            op.operands[side] = _view(b, op, side, *sources[op, side])
    remove_dead(program.body)
    return True


def _view(b: Rewriter, dot: Op, side: int, source: Value, transposed: bool) -> Value:
    storage = source.type.storage
    matrix = storage and as_operand(storage.tile, dot.attrs["mma"], side, transposed)
    assert storage and matrix
    return b.define("matrix_view", [source], like(dot.operands[side], storage=Storage(matrix, storage.buffer))).result


def form(value: Value, layout: Layout, mma: Mma, side: int, warp: int) -> SharedTile:
    """Rows run the way that the threads hold neighbours, if the instruction allows; else along k."""
    inner = max((1 - side, side), key=lambda axis: (layout.run(axis), warp_reach(layout, axis, warp)))
    if mma.unswizzled[side] and inner == side:
        return SharedTile.plain(value.dtype, value.shape, inner)
    tile = SharedTile.swizzled(value.dtype, value.shape, inner, mma.granule(side, inner))
    return tile if mma.reads(tile, side) else SharedTile.swizzled(value.dtype, value.shape, 1 - side)
