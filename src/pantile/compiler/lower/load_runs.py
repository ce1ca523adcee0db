"""Has a thread start all of a long run of loads before it uses any.

To save registers, ptxas would take a few at a time, and wait for memory after each few. It keeps to a `fenced` load.
"""

from __future__ import annotations

from itertools import groupby

from pantile.compiler.lower.threads import hidden_zero
from pantile.ir.core import Block, Op, Type
from pantile.ir.dtypes import int32, int64
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, slice_for

_MANY = 20  # instructions in a run
_SOME = 8  # in the load that ends it
_FEW = 3


def apply(program: Program, tight: bool) -> None:
    """The program is lowered. If its registers are `tight`, ptxas would take even a short first run in parts."""
    if tight:
        _keep_scalars_in_flight(program)
    for block in blocks(program.body):
        ops: list[Op] = []
        for _, group in groupby(
            block.ops, lambda op: op.name == "load_global" or not (op.blocks or OPS[op.name].effects)
        ):
            run = list(group)
            loads = [op for op in run if op.name == "load_global"]
            counts = [op.result.type.count // op.attrs["width"] for op in loads]
            long = [op for op, count in zip(loads, counts, strict=True) if count >= _SOME]
            if tight and sum(counts) >= _FEW:
                loads = [op for op in loads if not {*slice_for(Block(ops=run), op.operands)} & {*loads}]
                first = set(slice_for(Block(ops=run), [op.result for op in loads]))
                run.sort(key=lambda op: op not in first)
                loads[-1].attrs["fenced"], tight = True, False
            elif long and sum(counts) >= _MANY:
                long[-1].attrs["fenced"] = True
            ops += run
        block.ops = ops


def _keep_scalars_in_flight(program: Program) -> None:
    """ptxas moves what a whole warp loads from one address to a uniform register, and so waits for it at once."""
    b = Rewriter(program)
    for op in b.before_each(program.body, ["load_global"]):
        if not op.result.shape:
            own = b.apply("and", b.value("thread_id", (), Type(int32)), hidden_zero(b))
            op.operands[0] = b.apply("add", op.operands[0], b.cast(own, int64))
