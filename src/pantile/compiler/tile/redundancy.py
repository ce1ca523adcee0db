"""Loads a tile once where a kernel loads it twice, or in every step of a loop.

The tracer already makes each pure op once, and the vendors' compilers hoist arithmetic. They can do neither for a load,
a reduction or a dot, nor for what is computed from one.
"""

from __future__ import annotations

from pantile.compiler.analysis.views import Users, views
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import lasts
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, slice_for, substitute, users

_MOST_WORDS = 16  # registers of a thread, for the tiles that one loop is given
_OPERAND_SHARE = 4  # a loop's invariant dot operands may take this fraction of shared memory
_COSTLY = ("load", "reduce", "scan", "dot")


def merge_loads(program: Program, _: object = None) -> bool:
    """Within a block, as long as nothing is written. Tiles that then have equal operands are merged too."""
    same: dict[Value, Value] = {}
    for block in list(blocks(program.body)):
        known: dict[object, Op] = {}
        kept = []
        for op in block.ops:
            op.operands = [same.get(x, x) for x in op.operands]
            if op.blocks or lasts(op.name):
                known.clear()
            elif op.results and op.results[0].shape and (op.name == "load" or not OPS[op.name].effects):
                first = known.setdefault((op.name, *op.operands, op.results[0].type, *op.attrs.items()), op)
                if first is not op:
                    same.update(zip(op.results, first.results, strict=True))
                    continue
            kept.append(op)
        block.ops = kept
    substitute(program.body, same)
    return bool(same)


def hoist_invariants(program: Program, options: Options) -> bool:
    changed = False
    for loop in reversed(loops(program)):
        if hoisted := _worth_hoisting(loop, options):
            at = loop.outer.ops.index(loop.op)
            loop.outer.ops[at:at] = hoisted
            loop.body.ops = [op for op in loop.body.ops if op not in hoisted]
            changed = True
    return changed


def _invariant_ops(loop: Loop) -> list[Op]:
    varying, found = set(loop.body.params), []
    for op in loop.body.ops:
        reads_input = op.name == "load" and not loop.program.tensors[op.attrs["tensor"]].writable
        if (reads_input or not OPS[op.name].effects) and varying.isdisjoint(op.operands):
            found.append(op)
        else:
            varying.update(op.results)
    return found


def _worth_hoisting(loop: Loop, options: Options) -> list[Op]:
    """Those that make the invariant tiles which a step reads, as far as there is room to hold them."""

    def is_costly(ops: list[Op]) -> bool:
        return any(op.name in _COSTLY and op.results[0].shape for op in ops)

    invariant = Block(ops=_invariant_ops(loop))
    if not is_costly(invariant.ops) or any(op.name == "atomic" for op in loop.body.walk()):
        return []
    used, wanted = users(loop.body), []
    room = {False: 4 * _MOST_WORDS * options.threads, True: options.target.shared_bytes // _OPERAND_SHARE}
    for x in (x for op in invariant.ops for x in op.results if any(user not in invariant.ops for user in used[x])):
        size, is_operand = x.type.count * x.dtype.bytes, _is_operand(x, used)
        if size <= room[is_operand] and is_costly(slice_for(invariant, [x])):
            room[is_operand] -= size
            wanted.append(x)
    return slice_for(invariant, wanted)


def _is_operand(x: Value, used: Users) -> bool:
    return any(isinstance(op, Op) and op.name == "dot" for view, _ in views(x, used) for op in used[view])
