"""Hoists out of a loop the read of a narrow asynchronous dot's left operand, as far as there are spare registers.

An instruction with fewer than 64 columns waits for shared memory, mostly to read its left operand. If a loop does not
change that operand, its first columns are read once, and the dot is made in two parts.
"""

from __future__ import annotations

import math

from pantile.compiler.options import Options
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout, registers
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, insert_at_definitions, like

_WIDE = 64  # columns from which an instruction takes as long as reading its operands
_FRAGMENT = 4  # registers of one instruction's left operand
_OVERHEAD = 46  # registers for addresses and passing values


def hoist_operand_reads(program: Program, options: Options) -> bool:
    """For at most one dot, in a role whose registers setmaxnreg fixes."""
    budget, around = consumer(program)[0].registers or 0, dict(program.body.nested())
    for op in (op for op in around if budget and op.name == "dot"):
        mma, view, loop = op.attrs["mma"], op.operands[0], around[op][-1]
        instruction = mma.async_instruction
        if not instruction or mma.width >= _WIDE or mma.a.count != instruction.a.count or loop.name != "for":
            continue
        left = view.op.operands[0] if view.op and view.op.name == "matrix_view" else view
        if not _is_copy(left) or left.type.storage != view.type.storage or left.dtype.bytes != 2:
            continue
        steps = min((budget - _OVERHEAD - _needed(loop)) // _FRAGMENT, left.shape[1] // mma.a.shape[1] - 1)
        if left.op and loop not in around[left.op] and steps > 0:
            layout = Layout.of(mma.a.axes[0], (*mma.a.axes[1], registers(steps, mma.a.count)))
            _split(program, loop, op, left, like(left, layout))
            return True
    return False


def _split(program: Program, loop: Op, dot: Op, left: Value, held: Value) -> None:
    assert left.op is not None
    held.op = Op("read_shared", [left], {"start": (0, 0)}, [held], location=left.op.location)
    insert_at_definitions(program.body, {left: [held.op]})
    b, first = Rewriter(program), held.shape[1]
    b.location = dot.location
    with b.rewriting(loop.blocks[0]) as ops:
        b.keep(*ops[: ops.index(dot)])
        part = b.define("dot", [held, *dot.operands[1:]], like(dot.result), **dot.attrs, inner=range(first))
        dot.operands[2:], dot.attrs["inner"] = part.results, range(first, left.shape[1])
        b.keep(*ops[ops.index(dot) :])


def _is_copy(x: Value) -> bool:
    return x.op is not None and x.op.name == "write_shared"


def _needed(loop: Op) -> int:
    """Registers for the tiles that a loop carries or finds outside it, and for the dots that start a new sum."""
    (body,) = loop.blocks
    inside = list(body.walk())
    made = {value for op in inside for value in (*op.results, *(x for block in op.blocks for x in block.params))}
    found = {x for op in inside for x in op.operands if x not in made and not _is_copy(x)}
    sums = {op.result for op in inside if op.name == "dot" and len(op.operands) == 2}
    return sum(math.ceil(x.type.layout.count * x.dtype.bytes / 4) for x in {*body.params, *found, *sums} if x.shape)
