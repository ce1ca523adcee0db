"""Puts in shared memory each operand of a `dot` that the instruction cannot take from where it is.

The copy is made where the tile is defined, so an operand that a loop does not change is copied once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from pantile.compiler.layout import swizzles
from pantile.compiler.layout.coalescing import free_conversion, warp_reach
from pantile.compiler.mma.selection import Product
from pantile.compiler.pipeline.rings import serves, serves_as
from pantile.compiler.rewrite import blocks, merges_rows
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.shared_tile import SharedTile
from pantile.targets import Target


def _untransposed(value: Value) -> tuple[Value, bool]:
    flipped = False
    while value.op is not None and value.op.name == "transpose":
        flipped ^= tuple(value.op.attrs["order"]) == (1, 0)
        value = value.op.operands[0]
    return value, flipped


def place(
    program: Program,
    products: Mapping[Op, Product],
    in_shared: Mapping[Op, SharedTile],
    layouts: Mapping[Value, Layout],
    free: Collection[Value],
    count: int,
    target: Target,
) -> None:
    """Afterwards a dot's operand is in registers, or is a ring load or a `share`, seen transposed if `flipped`.

    A ring load with more than two axes is seen with its rows merged.
    """
    copies: dict[Value, list[Op]] = {}
    uses: dict[Op, list[swizzles.Use]] = {}
    warp = target.warp_size
    for op, product in products.items():
        flips = [False, False]
        op.attrs["shared_left"] = True
        for side in (0, 1):
            value = op.operands[side]
            root, flipped = _untransposed(value)
            order = (1, 0) if flipped else (0, 1)
            loaded = root.op.operands[0] if root.op and merges_rows(root.op) else root
            if loaded.op and loaded.op in in_shared and serves_as(in_shared[loaded.op], product, side, flipped):
                op.operands[side], flips[side] = loaded, flipped
                continue
            whole = product.a_whole if side == 0 else None
            if whole and (value in free or free_conversion(layouts[value], whole, count) is not None):
                op.attrs["shared_left"] = False
                continue
            made = [c for c in copies.get(root, []) if serves(c.attrs["format"].transpose(order), product, side)]
            if not made:
                tile = _format(value, layouts[root].transpose(order), product, side, warp).transpose(order)
                made = [Op("share", [root], {"format": tile}, location=op.location)]
                made[0].results = [Value(root.type, made[0], name=root.name)]
                copies.setdefault(root, []).append(made[0])
                uses[made[0]] = [swizzles.Use(layouts[root], reading=False)]
            if fragment := (product.a, product.b)[side]:
                uses[made[0]].append(swizzles.Use(fragment.transpose(order), reading=True))
            op.operands[side], flips[side] = made[0].result, flipped
        op.attrs["flipped"] = tuple(flips)
    for copy, own in uses.items():
        copy.attrs["format"] = swizzles.improve(copy.attrs["format"], own, target)
    for block in list(blocks(program.body)):
        ops = [copy for param in block.params for copy in copies.get(param, [])]
        for op in block.ops:
            ops += [op, *(copy for result in op.results for copy in copies.get(result, []))]
        block.ops = ops


def _format(value: Value, layout: Layout, product: Product, side: int, warp: int) -> SharedTile:
    """Rows run the way that the threads hold neighbours, if the instruction allows; else along the inner dimension."""
    inner = max((1 - side, side), key=lambda axis: (layout.run(axis), warp_reach(layout, axis, warp)))
    if product.unswizzled[side] and inner == side:
        return SharedTile.plain(value.dtype, value.shape, inner)
    tile = SharedTile.swizzled(value.dtype, value.shape, inner, product.granule(side, inner))
    return tile if serves(tile, product, side) else SharedTile.swizzled(value.dtype, value.shape, 1 - side)
