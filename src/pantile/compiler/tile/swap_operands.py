"""Computes a product transposed where that makes the atomics that take its result cheaper.

An atomic moves one element a lane. If a matrix instruction leaves neighbouring columns in one lane and neighbouring
rows in neighbouring lanes, each atomic fills only half of the sectors that it touches, unless rows and columns swap.
"""

from __future__ import annotations

from pantile.compiler.layout.coalescing import contiguous_axis
from pantile.compiler.rewrite import blocks, users
from pantile.compiler.tile.masks import accessed
from pantile.ir.core import Op, Type, Value
from pantile.ir.program import Program
from pantile.targets import Target


def apply(program: Program, target: Target) -> None:
    instruction = target.mma[0]
    if target.has_async_mma or instruction.c.run(1) == 1:  # the copy engine adds up the first kind
        return
    used = users(program.body)

    def gains(op: Op) -> bool:
        if op.name != "dot" or len(op.operands) > 2 or len(used[op.result]) != 1:
            return False
        (user,), (m, n) = used[op.result], op.result.shape
        if not isinstance(user, Op) or user.name != "atomic" or accessed(user) is not op.result:
            return False
        fits = not (n % instruction.shape[0] or m % instruction.shape[1])
        return fits and contiguous_axis(user, program.tensors[user.attrs["tensor"]]) == 1

    for block in blocks(program.body):
        block.ops = [new for op in block.ops for new in (_turned(op) if gains(op) else [op])]


def _turned(dot: Op) -> list[Op]:
    def transpose(x: Value, result: Value | None = None) -> Op:
        op = Op("transpose", [x], {"order": (1, 0)}, location=dot.location)
        op.results = [result or Value(Type.of(x.dtype, *x.shape[::-1]), name=x.name)]
        op.result.op = op
        return op

    result, operands = dot.result, [transpose(x) for x in dot.operands[::-1]]
    dot.operands = [op.result for op in operands]
    dot.results = [Value(Type.of(result.dtype, *result.shape[::-1]), dot, name=result.name)]
    return [*operands, dot, transpose(dot.result, result)]
