"""Takes a few of a thread's elements at a time through a long stretch of elementwise arithmetic.

ptxas keeps close to the order that it is given. With one op after another on all of a thread's elements, every
temporary of such a stretch, as of Philox, takes a register for each element.
"""

from __future__ import annotations

from pantile.compiler.lower.threads import vector
from pantile.ir.core import Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks

_WIDTH = 4
_LONG = 32  # ops on each element


def apply(program: Program) -> None:
    """The program is lowered."""
    b = Rewriter(program)
    for block in [block for block in blocks(program.body) if len(block.ops) >= _LONG]:
        with b.rewriting(block) as ops:
            stretch: list[Op] = []
            made: set[Value] = set()
            for op in ops:
                if _is_wide(op) and (not stretch or op.result.type.count == stretch[0].result.type.count):
                    stretch.append(op)
                    made.add(op.result)
                    continue
                if OPS[op.name].effects or not made.isdisjoint(op.operands):
                    _emit(b, stretch)
                    stretch, made = [], set()
                b.keep(op)
            _emit(b, stretch)
    remove_dead(program.body)


def _is_wide(op: Op) -> bool:
    if not (OPS[op.name].elementwise or op.name == "fma") or op.result.dtype.is_narrow:
        return False
    return op.result.type.count > _WIDTH and op.result.type.count % _WIDTH == 0


def _emit(b: Rewriter, stretch: list[Op]) -> None:
    if len(stretch) < _LONG:
        b.keep(*stretch)
        return
    parts: dict[Value, list[Value]] = {op.result: [] for op in stretch}
    for first in range(0, stretch[0].result.type.count, _WIDTH):
        for op in stretch:
            b.location, places = op.location, range(first, first + _WIDTH)
            operands = [parts[x][-1] if x in parts else b.take([x], places) if x.shape else x for x in op.operands]
            part = Value(vector(op.result.dtype, _WIDTH), facts=op.result.facts, name=op.result.name)
            parts[op.result].append(b.define(op.name, operands, part, **op.attrs).result)
    for whole, pieces in parts.items():
        b.define("take", pieces, whole, indices=tuple(range(whole.type.count)))
