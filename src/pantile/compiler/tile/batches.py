"""Turns a `batched_dot` whose right operand is one matrix into a plain `dot`, with the left ones stacked.

That is any with a batch of one, and any by shared weights. They then get all that a GEMM does, wgmma included.
"""

from __future__ import annotations

import math

from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.ir.core import Axis, Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, substitute


def flatten_batches(program: Program, options: Options) -> bool:
    if not (dots := {op for op in program.body.walk() if _has_one_right_operand(op)}):
        return False
    b = Rewriter(program)
    for block in list(blocks(program.body)):
        with b.rewriting(block) as ops:
            for op in ops:
                b.location = op.location
                if op in dots:
                    operands = [_stacked(b, x) for x in op.operands]
                    matrix = b.value("dot", operands, _stacked_type(op.result), **op.attrs)
                    b.define("reshape", [matrix], op.result)
                else:
                    b.keep(op)
    results = {op.result for op in dots}
    for loop in loops(program):
        for position in [i for i, x in enumerate(loop.body.yields) if x in results]:
            _carry_stacked(loop, position)
    remove_dead(program.body)
    return True


def _has_one_right_operand(op: Op) -> bool:
    return op.name == "batched_dot" and math.prod(op.operands[1].shape[:-2]) == 1


def _stacked_type(x: Value) -> Type:
    *_, rows, columns = x.type.axes
    return Type(x.dtype, (Axis(math.prod(x.shape[:-1]), name=rows.name), columns))


def _stacked(b: Rewriter, x: Value) -> Value:
    """The matrices one below another. A transpose is left outermost, where a dot gets it for nothing."""
    type_, op, rank = _stacked_type(x), x.op, len(x.shape)
    if op is not None and op.name == "reshape" and op.operands[0].shape == type_.shape:
        return op.operands[0]
    swaps = op is not None and op.name == "transpose" and op.attrs["order"][-2:] == (rank - 1, rank - 2)
    if op is not None and swaps and type_.shape == x.shape[-2:]:
        return b.value("transpose", [_stacked(b, op.operands[0])], type_, order=(1, 0))
    return b.value("reshape", [x], type_)


def _carry_stacked(loop: Loop, position: int) -> None:
    """Carries the plain dot's own result, so that it can stay in flight from one step to the next."""
    old_param, old_result = loop.body.params[1 + position], loop.op.results[position]
    reshape = loop.body.yields[position].op
    assert reshape is not None
    with loop.before() as b:
        param = loop.carry(_stacked(b, loop.op.operands[1 + position]))
    result = loop.feed(param, reshape.operands[0])
    views = [op.result for op in loop.body.walk() if op.name == "reshape" and op.operands == [old_param]]
    same = {view: param for view in views if view.shape == param.shape}
    with loop.inserting(loop.body, 0) as b:
        same[old_param] = b.value("reshape", [param], old_param.type)
    with loop.after() as b:
        same[old_result] = b.value("reshape", [result], old_result.type)
    substitute(loop.program.body, same)
