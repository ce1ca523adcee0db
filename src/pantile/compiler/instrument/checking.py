"""Turns a program's checks into stores to a flag in host memory, which the host reads without waiting.

A thread whose condition is false stores the check's code, and goes on. A trap would cost the process its context.
"""

from __future__ import annotations

import zlib
from functools import lru_cache, reduce

from pantile.ir.core import Op
from pantile.ir.dtypes import int64, uint32
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, clone, with_vectors

FLAG = "$failed"


def _code(program: Program, op: Op) -> int:
    """Never 0, and the same in every process."""
    return zlib.crc32(ascii((program.name, op.attrs["message"])).encode()) or 1


@lru_cache(maxsize=512)  # every new plan asks
def reported(program: Program) -> dict[int, Op]:
    """The checks that a chip makes of a finished program, by their codes."""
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
    if not any(op.name == "check" for op in lowered.body.walk()):
        return lowered
    b = Rewriter(with_vectors(lowered, {FLAG: (uint32, 1)}))
    for op in b.before_each(b.program.body, ["check"]):
        (held,) = op.operands
        holds = reduce(lambda x, y: b.apply("and", x, y), (b.take([held], [i]) for i in range(held.type.count)))
        zero, code = b.constant(0, int64), b.constant(_code(lowered, op), uint32)
        op.name, op.operands = "store_global", [zero, zero, b.apply("not", holds), code]
        op.attrs = {"tensor": FLAG, "width": 1, "cache": None}
    return b.program
