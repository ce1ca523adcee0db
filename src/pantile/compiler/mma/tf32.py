"""Rounds the operands of asynchronous TF32 dots. The tensor cores only drop the low bits, which would shrink every sum.

TMA rounds for nothing as it copies. Any other operand is rounded in registers, as a warp's MMA's fragments all are.
"""

from __future__ import annotations

from dataclasses import replace

from pantile.compiler.analysis.views import Users, only_renames, untransposed, views
from pantile.compiler.options import Options
from pantile.ir.core import Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import float32
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, users
from pantile.ir.scheduled import Boxes, Ring


def round_to_tf32(program: Program, options: Options) -> bool:
    if not any(map(_is_tf32, program.body.walk())):
        return False
    used, b = users(program.body), Rewriter(program)
    loads = [op for op in program.body.walk() if op.name == "load" and "ring" in op.attrs]
    rings: dict[Value, Ring] = {view: op.attrs["ring"] for op in loads for view, _ in views(op.result, used)}
    shared = {ring for view, ring in rings.items() if not _is_only_multiplied(view, used)}
    rounding = {ring for ring in rings.values() if ring not in shared and isinstance(ring.copy, Boxes)}
    for ring in rounding:
        assert isinstance(ring.copy, Boxes)
        last = ring.copy.last and replace(ring.copy.last, tf32=True)
        ring.copy = replace(ring.copy, map=replace(ring.copy.map, tf32=True), last=last)
    for op in b.before_each(program.body, ["dot"]):
        for side, x in enumerate(op.operands[:2] if _is_tf32(op) else ()):
            if (source := rings.get(x)) in rounding:
                continue
            if source:
                source.read_by_threads = (source.lead or source).read_by_threads = True
            root, transposed = untransposed(x)
            rounded = b.value("round_tf32", [root], replace(root.type, storage=None))
            op.operands[side] = b.value("transpose", [rounded], x.type, order=(1, 0)) if transposed else rounded
    remove_dead(program.body)
    return True


def _is_tf32(op: Op) -> bool:
    return op.name == "dot" and op.operands[0].dtype is float32 and bool(op.attrs["mma"].async_instruction)


def _is_only_multiplied(x: Value, used: Users) -> bool:
    readers = (user for user in used[x] if not only_renames(user))
    return all(isinstance(user, Op) and _is_tf32(user) and x not in user.operands[2:] for user in readers)
