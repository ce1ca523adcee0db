"""Starts a loop's small reads from ring slots before the asynchronous dots that they would otherwise queue behind.

A dot with both operands in shared memory can take all of its bandwidth. A read that is issued while one runs then holds
up the arithmetic that was meant to overlap that dot.
"""

from __future__ import annotations

from pantile.compiler.analysis.footprint import words
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import loops
from pantile.ir.core import Block, Op
from pantile.ir.program import Program
from pantile.ir.scheduled.protocols import slot_of

_MOST_REGISTERS = 32


def read_early(program: Program, options: Options) -> bool:
    """For vectors that are read after the first of two such dots has ended. They go before both."""
    bodies = (loop.body for loop in loops(program))
    lifted = [op for body in bodies for op in [*body.ops] if _is_small_read(op) and _lift(body, op)]
    return bool(lifted)


def _is_small_read(op: Op) -> bool:
    is_vector = op.name == "read_shared" and len(op.result.shape) == 1
    return is_vector and slot_of(op.operands[0]) is not None and words(op.result) <= _MOST_REGISTERS


def _lift(body: Block, read: Op) -> bool:
    """The wait for its slot goes with it, but past no release, for which the producer may be waiting."""
    before, slot = body.ops[: body.ops.index(read)], slot_of(read.operands[0])
    marks = [op for op in before if op.name in ("async_dot", "dot_wait")][-3:]
    if [op.name for op in marks] != ["async_dot", "async_dot", "dot_wait"] or not marks[2].attrs["pending"]:
        return False
    position = before.index(marks[0])
    if not marks[1].operands[0].type.storage or read.operands[0].op not in before[:position]:
        return False
    waits = [op for op in before[position:] if op.name == "wait" and op.operands[0] is slot]
    if any(op.name == "release" for wait in waits for op in Block(ops=before[position : before.index(wait)]).walk()):
        return False
    moved = [*waits, read]
    body.ops = [*before[:position], *moved, *(op for op in body.ops[position:] if op not in moved)]
    return True
