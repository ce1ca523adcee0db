"""Makes the two halves of one 32-bit product with one wide multiplication. Each round of Philox takes two such."""

from __future__ import annotations

from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import uint64
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter


def apply(program: Program) -> None:
    """The program is lowered."""
    highs = {frozenset(op.operands) for op in program.body.walk() if op.name == "mul_high"}
    both = highs and {frozenset(op.operands) for op in program.body.walk() if op.name == "mul"} & highs
    if not both:
        return
    b = Rewriter(program)
    for op in b.before_each(program.body, ["mul", "mul_high"]):
        if frozenset(op.operands) in both:
            wide = b.apply("mul", *(b.cast(x, uint64) for x in op.operands))
            op.name, op.operands = "cast", [wide if op.name == "mul" else b.apply("shr", wide, 32)]
    remove_dead(program.body)
