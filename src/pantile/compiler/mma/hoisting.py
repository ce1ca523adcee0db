"""Keeps the first columns of a narrow product's left operand in spare registers.

A warpgroup instruction with fewer than 64 columns waits for shared memory, mostly to read its left operand. If a loop
does not change that operand, what the registers hold of it is read once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from pantile.compiler.mma.selection import Product
from pantile.compiler.rewrite import nested
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout
from pantile.ir.program import Program

_WIDE = 64  # columns from which an instruction takes as long as reading its operands
_FRAGMENT = 4  # registers of one instruction's left operand
_OVERHEAD = 46  # registers for addresses and passing values


def choose(
    program: Program, products: Mapping[Op, Product], layouts: Mapping[Value, Layout], registers: int
) -> dict[Op, Layout]:
    """The layout of what is held, for at most one `dot`, whose left operand is a `share`. A thread has `registers`."""
    around = dict(nested(program.body))
    for op, product in products.items():
        left, loop = op.operands[0], around[op][-1] if around[op] else None
        narrow = product.kind == "warpgroup" and product.width < _WIDE and product.a.shape[0] == 64 * product.parts[0]
        if not (narrow and loop and loop.name == "for" and left.op and left.op.name == "share"):
            continue
        if loop in around[left.op] or op.attrs["flipped"][0] or left.dtype.bytes != 2:
            continue
        spare = registers - _OVERHEAD - _needed(loop, products, layouts)
        steps = min(spare // _FRAGMENT, left.shape[1] // product.a.shape[1] - 1)
        if steps > 0:
            return {op: product.leading(steps)}
    return {}


def _needed(loop: Op, products: Mapping[Op, Product], layouts: Mapping[Value, Layout]) -> int:
    """Registers for the tiles that a loop carries or finds in registers, and for the products that start a new sum."""
    (body,) = loop.blocks
    inside = list(body.walk())
    made = {value for op in inside for value in (*op.results, *(x for block in op.blocks for x in block.params))}
    found = {x for op in inside for x in op.operands if x not in made and not (x.op and x.op.name == "share")}
    sums = {op.result for op in inside if op in products and len(op.operands) == 2}
    tiles = [x for x in {*body.params, *found, *sums} if x.shape and x in layouts]
    return sum(math.ceil(layouts[x].count * x.dtype.bytes / 4) for x in tiles)
