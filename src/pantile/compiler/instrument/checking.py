"""Turns a program's checks into stores to a flag in host memory, which the host reads without waiting.

A thread whose condition is false stores the check's code, and goes on. A trap would cost the process its context.
"""

from __future__ import annotations

import zlib
from dataclasses import replace
from functools import reduce

from pantile.ir.builder import Builder
from pantile.ir.core import Block, Op
from pantile.ir.dtypes import int64, uint32
from pantile.ir.program import Program, Stride, TensorParam
from pantile.ir.rewrite import blocks, clone

FLAG = "$failed"


def _code(program: Program, op: Op) -> int:
    """Never 0, and the same in every process."""
    return zlib.crc32(ascii((program.name, op.attrs["message"])).encode()) or 1


def reported(program: Program) -> dict[int, Op]:
    """The checks that a chip makes, by their codes."""
    checks = (op for op in program.body.walk() if op.name == "check" and not op.attrs["interpreter_only"])
    return {_code(program, op): op for op in checks}


def for_chips(traced: Program) -> Program:
    """The program without what only the interpreter checks or shows."""
    if not any(op.name == "check" for op in traced.body.walk()):
        return traced
    program = clone(traced)
    for block in blocks(program.body):
        block.ops = [op for op in block.ops if not (op.name == "check" and op.attrs["interpreter_only"])]
        for op in (op for op in block.ops if op.name == "check"):
            del op.operands[1:]
    return program


def through_memory(lowered: Program) -> Program:
    """The program with no `check`. It then takes `FLAG`, one word."""
    if not reported(lowered):
        return lowered
    flag = TensorParam(FLAG, uint32, ("1",), (Stride.UNIT,), True, True)
    program = replace(clone(lowered), tensors={**lowered.tensors, FLAG: flag}, dims={**lowered.dims, "1": 1})
    b = Builder(program)
    for block in list(blocks(program.body)):
        block.ops = [each for op in block.ops for each in (_store(b, op) if op.name == "check" else [op])]
    return program


def _store(b: Builder, op: Op) -> list[Op]:
    b.location, (held,) = op.location, op.operands
    with b.inside(Block()) as block:
        holds = reduce(lambda x, y: b.apply("and", x, y), (b.take([held], [i]) for i in range(held.type.count)))
        zero, code = b.constant(0, int64), b.constant(_code(b.program, op), uint32)
        b.op("store_global", [zero, zero, b.apply("not", holds), code], tensor=FLAG, width=1, cache=None)
    return block.ops
