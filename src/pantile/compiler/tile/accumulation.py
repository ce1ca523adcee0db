"""Turns `acc + a @ b` into `dot(a, b, acc)`, where a loop carries the sum, so that the MMA does the addition.

Dots of 8-bit floats are left alone: Hopper's tensor cores keep only 14 bits of their sums, and adding in float32 is
how a kernel avoids that.
"""

from __future__ import annotations

from pantile.compiler.analysis.views import Users
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.ops.tile import DOTS
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, users


def accumulate_in_dots(program: Program, _: object = None) -> bool:
    if not any(op.name in DOTS and len(op.operands) == 2 and around for op, around in program.body.nested()):
        return False
    used, changed = users(program.body), False
    for loop in [op for op in program.body.walk() if op.name in ("for", "while")]:
        changed |= _in_block(Rewriter(program), loop.blocks[0], set(loop.blocks[0].params), used)
    if changed:
        remove_dead(program.body)
    return changed


def _in_block(b: Rewriter, block: Block, sums: set[Value], used: Users) -> bool:
    """`sums` are the carried tiles, and they gain what is scaled or accumulated from those."""
    changed = False
    with b.rewriting(block) as ops:
        for op in ops:
            if op.name in ("add", "mul", *DOTS) and sums.intersection(op.operands[2 * (op.name in DOTS) :]):
                sums.add(op.result)
            for inner in op.blocks if op.name == "if" else ():
                changed |= _in_block(b, inner, sums, used)
            for acc, term in (op.operands, op.operands[::-1]) if op.name == "add" else ():
                if acc in sums and acc.type == op.result.type and (dots := _dots(term, op, ops, used)):
                    for dot in dots:
                        b.location, result = dot.location, op.result if dot is dots[-1] else Value(acc.type)
                        acc = b.define(dot.name, [*dot.operands, acc], result, **dot.attrs).result
                    changed = True
                    break
            else:
                b.keep(op)
    return changed


def _dots(term: Value, total: Op, ops: list[Op], used: Users) -> list[Op]:
    """The dots among `ops` that a term is the sum of, if nothing else reads them."""
    op = term.op
    if op is None or op.name not in ("add", *DOTS) or op not in ops:
        return []
    if len(used[term]) != 1 or term.type != total.result.type:
        return []
    if op.name == "add":
        left, right = (_dots(x, total, ops, used) for x in op.operands)
        return left + right if left and right else []
    is_float8 = op.operands[0].dtype.is_float and op.operands[0].dtype.bytes == 1
    return [] if is_float8 or len(op.operands) > 2 else [op]
