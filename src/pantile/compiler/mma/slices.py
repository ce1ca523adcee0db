"""Cuts each dot on warp-wide instructions into slices along k, each with the reads of its own fragments.

cp.async copies that follow the dot are issued behind its first slice, once the tensor cores have work. Where a loop
only adds up tiles from rings, the slices are software-pipelined by one: each is multiplied after the next one's reads
have been issued, and a step's last covers the next step's barrier and first reads.
"""

from __future__ import annotations

from pantile.compiler.analysis.views import Users
from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.ir.core import Op, Value
from pantile.ir.layout import Layout
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, blocks, like, users
from pantile.ir.scheduled.layout_rules import is_view


def slice_dots(program: Program, options: Options) -> bool:
    if not any(map(_by_warps, program.body.walk())):
        return False
    b, used = Rewriter(program), users(program.body)
    pipelined = {dot: loop for loop in loops(program) if (dot := _only_dot(loop, used))}
    for block in reversed(list(blocks(program.body))):
        with b.rewriting(block) as ops:
            position = 0
            while position < len(ops):
                op, position = ops[position], position + 1
                if not _by_warps(op):
                    b.keep(op)
                    continue
                copies = _copies(ops, position)
                position += len(copies)
                b.location = op.location
                _slice(b, op, copies, pipelined.get(op))
    return True


def _by_warps(op: Op) -> bool:
    return op.name == "dot" and op.attrs["mma"].instruction is not None and is_view(op.operands[1])


def _only_dot(loop: Loop, used: Users) -> Op | None:
    dots = [op for op in loop.body.walk() if op.name == "dot"]
    if len(dots) != 1 or not _by_warps(dots[0]) or not loop.accumulators(used):
        return None
    sources = [x.op.operands[0].op if x.op and is_view(x) else None for x in dots[0].operands[:2]]
    return dots[0] if all(op and op.name == "slot_tile" for op in sources) else None


def _copies(ops: list[Op], start: int) -> list[Op]:
    """The ops from `start` that issue a later step's copies, if the cp.async pipeline has put those there."""
    for end in range(start, len(ops)):
        if ops[end].name in ("dot", "acquire", "commit"):
            return ops[start : end + 1] if ops[end].name == "commit" else []
    return []


def _slice(b: Rewriter, dot: Op, copies: list[Op], loop: Loop | None) -> None:
    mma, (left, right, *acc), result = dot.attrs["mma"], dot.operands, dot.result

    def fragment(x: Value, layout: Layout, side: int, inner: int) -> Value:
        if x.type.storage:
            return b.define("read_shared", [x], like(x, layout), start=(inner, 0) if side else (0, inner)).result
        return b.define("slice", [x], like(x, layout), axis=1, start=inner).result

    def zeros(builder: Rewriter, x: Value, layout: Layout) -> Value:
        return builder.define("broadcast", [builder.constant(0, x.dtype)], like(x, layout)).result

    owed: list[Value] = []
    if loop:
        with loop.before() as before:
            owed = [loop.carry(zeros(before, x, layout)) for x, layout in ((left, mma.a), (right, mma.b))]
    params, starts = owed, range(0, right.shape[0], mma.a.shape[1])
    acc = acc or [zeros(b, result, mma.c)]
    for inner in starts:
        fragments = [fragment(left, mma.a, 0, inner), fragment(right, mma.b, 1, inner)]
        if loop:
            fragments, owed = owed, fragments
        acc = b.define("dot", [*fragments, *acc], result if inner == starts[-1] else like(result), **dot.attrs).results
        b.keep(*copies * (inner == 0))
    if loop:
        last = [loop.feed(param, value) for param, value in zip(params, owed, strict=True)]
        total, unfinished = loop.take_result(result)
        with loop.after() as after:
            after.location = dot.location
            after.define("dot", [*last, unfinished], total, **dot.attrs)
