"""Waits for the next step's slot while this step's last dot runs, where every dot starts from zero.

Such a step adds each result to its sums before it starts another dot, and the other warpgroup's dots barely cover that.
So whatever else lies between two steps leaves the tensor cores idle: the wait, and the making of descriptors.
"""

from __future__ import annotations

from pantile.compiler.options import Options
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.compiler.pipeline.roles import consumer
from pantile.ir.core import Op
from pantile.ir.program import Program
from pantile.ir.scheduled import WARPGROUP

_LEAST_STAGES = 3  # two are held for a moment


def wait_ahead(program: Program, options: Options) -> bool:
    if not options.schedule.lockstep or options.schedule.turns or options.threads < 2 * WARPGROUP:
        return False
    own = set(consumer(program)[1].walk())
    found = [(loop, wait) for loop in loops(program) if loop.op in own and (wait := _only_wait(loop))]
    for loop, wait in found:
        ring, ops = wait.attrs["ring"], loop.body.ops
        for op in (op for op in ops if op is wait or op.name == "async_dot"):
            op.attrs["ahead"] = True
        last = max(i for i, op in enumerate(ops) if op.name == "dot_wait")
        with loop.inserting(loop.body, last) as b, b.when(b.apply("lt", b.apply("add", loop.index, 1), loop.count)):
            b.define("wait_ahead", [], ring=ring)
        with loop.before() as b, b.when(loop.has_steps(b)):
            b.define("wait_ahead", [], ring=ring)
    return bool(found)


def _only_wait(loop: Loop) -> Op | None:
    """Of a loop with one slot a step, whose dots read both operands there. The producer waits for nothing else."""
    ops = loop.body.ops
    waits, dots = ([op for op in ops if op.name == name] for name in ("wait", "async_dot"))
    if any(op.blocks for op in ops) or len(waits) != 1 or not waits[0].operands or "fence" in waits[0].attrs:
        return None
    from_zero = all(len(op.operands) == 2 and all(x.type.storage for x in op.operands) for op in dots)
    return waits[0] if dots and from_zero and waits[0].attrs["ring"].stages >= _LEAST_STAGES else None
