"""Does arithmetic on 16-bit floats two at a time, where that gives the same bits.

The language widens such operands to float32. A sum, difference or product of two that is rounded straight back equals
the one rounded directly, because float32 has more than twice their digits. It then takes half an instruction.
"""

from __future__ import annotations

import numpy as np

from pantile.ir.builder import Builder
from pantile.ir.core import Block, Op, Value
from pantile.ir.dtypes import DType, convert, float32
from pantile.ir.program import Program
from pantile.passes.rewrite import blocks, remove_dead, users


def apply(program: Program) -> None:
    """The program is lowered."""
    used, b = users(program.body), Builder(program)
    for block in blocks(program.body):
        ops: list[Op] = []
        for op in block.ops:
            wide = op.operands[0].op if op.name == "cast" else None
            if wide and wide in block.ops and len(used[op.operands[0]]) == 1 and _pairs(wide, op.result):
                with b.inside(Block()) as before:
                    b.location = op.location
                    op.operands = [_narrowed(b, x, op.result.dtype) for x in wide.operands]
                op.name, op.attrs = "paired", {"kind": wide.name}
                ops += before.ops
            ops.append(op)
        block.ops = ops
    remove_dead(program.body)


def _pairs(wide: Op, result: Value) -> bool:
    dtype = result.dtype
    fits = dtype.is_float and dtype.bytes == 2 and result.type.count > 1 and wide.name in ("add", "sub", "mul")
    return fits and wide.result.dtype is float32 and all(_is_exact(x, dtype) for x in wide.operands)


def _is_exact(x: Value, dtype: DType) -> bool:
    """Whether every element is known to be a value of `dtype`."""
    if isinstance(x.constant, float):
        return float(convert(np.array(x.constant), dtype)) == x.constant
    if x.op is not None and x.op.name == "take":
        return all(_is_exact(each, dtype) for each in x.op.operands)
    return x.op is not None and x.op.name == "cast" and x.op.operands[0].dtype is dtype


def _narrowed(b: Builder, x: Value, dtype: DType) -> Value:
    assert x.op is not None
    if x.op.name == "take":
        return b.take([_narrowed(b, each, dtype) for each in x.op.operands], x.op.attrs["indices"])
    return x.op.operands[0] if x.op.name == "cast" else b.constant(x.constant, dtype)
