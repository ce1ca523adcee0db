"""FlashAttention-3's ping-pong: the consumer warpgroups take turns to start their asynchronous dots.

A warpgroup passes the turn on before it does anything that could wait for another one.
"""

from __future__ import annotations

from pantile.compiler.options import Options
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Op
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks
from pantile.ir.scheduled import WARPGROUP

_BRIEF = ("advance", "wait", "release", "slot_tile", "matrix_view")


def insert_ping_pong(program: Program, options: Options) -> bool:
    (role, region), b = consumer(program), Rewriter(program)
    groups = role.threads // WARPGROUP
    if not (options.schedule.turns and 2 <= groups <= 4 and any(op.name == "async_dot" for op in region.walk())):
        return False
    for block in list(blocks(region)):
        has_turn = has_released = False
        with b.rewriting(block) as ops:
            for op in ops:
                # The producer may need the same release from a warpgroup that is still waiting for its turn.
                stalls = has_released and op.name == "wait"
                wants_turn = _takes_turn(op) or (has_turn and _is_brief(op, program) and not stalls)
                has_released = wants_turn and (has_released or op.name == "release")
                if wants_turn != has_turn:
                    b.location, has_turn = op.location, wants_turn
                    b.define("take_turn" if has_turn else "pass_turn", [])
                b.keep(op)
    b.location = program.location
    with b.rewriting(region) as ops:
        b.define("pass_turn", [], group=groups - 1)
        b.keep(*ops)
        b.define("take_turn", [], group=0)
    return True


def _takes_turn(op: Op) -> bool:
    """Not a dot that reads scratch, nor the first part of one: a barrier may have to come before it."""
    if op.name != "async_dot" or "inner" in op.attrs:
        return False
    return all(x.type.storage.buffer.lifetime == "kernel" for x in op.operands if x.type.storage)


def _is_brief(op: Op, program: Program) -> bool:
    """A barrier may have to come before any access to a tensor that the kernel writes."""
    if "tensor" in op.attrs and program.tensors[op.attrs["tensor"]].writable:
        return False
    is_scalar = not op.blocks and not any(value.shape for value in (*op.operands, *op.results))
    return op.name in _BRIEF or (is_scalar and op.name not in ("acquire", "dot_wait"))
