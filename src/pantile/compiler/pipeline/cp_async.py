"""The cp.async pipeline: the consumers themselves copy each step's tiles to shared memory, some steps ahead.

It serves kernels without a producer warp. Step i waits for its own copies and meets the other threads at one barrier.
Past it the slots of step i - 1 are free, and the copies of step i + stages - 1 go there. So it suits only loads that
are not conditional.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.layout.blocked import coalesced, contiguous_axis, is_aligned
from pantile.compiler.mma.operands import granule, operand_uses
from pantile.compiler.options import Options
from pantile.compiler.pipeline import gathers
from pantile.compiler.pipeline.loops import Loop, loops
from pantile.ir import integers
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, like, slice_for, users
from pantile.ir.scheduled import Ring, Vectors
from pantile.ir.shared_tile import SharedTile

_MOST_INDICES = 12  # that a consumer thread holds a step early


def choose_cp_async_rings(program: Program, options: Options) -> bool:
    copy = options.target.cp_async
    plain = [loop for loop in loops(program) if options.stages > 1 and not loop.has_rings()]
    if not copy or not plain:
        return False
    dependence, used = Dependence(program), users(program.body)
    repeated: set[Op] = set()  # for another step, and so never copied ahead themselves
    for loop in plain:
        loads = loop.early_loads(dependence)
        repeated.update(Block(ops=slice_for(loop.body, [value for op in loads for value in op.operands])).walk())
        for op in loads:
            tensor = program.tensors[op.attrs["tensor"]]
            inner = contiguous_axis(op, tensor)
            if inner is None or not is_aligned(tensor) or op in repeated:
                continue
            layout = coalesced(op, tensor, options.threads, options.target.warp_size)
            width = math.gcd(layout.run(inner), gathers.copy_width(op, program, inner, copy))
            uses = operand_uses(op.result, used)
            is_narrowed = width < min(layout.run(inner), max(copy.sizes) // tensor.dtype.bytes) and not uses
            if width * tensor.dtype.bytes in copy.sizes and not is_narrowed:  # registers can take whole vectors
                widest = granule(uses, inner)
                tile = SharedTile.swizzled(tensor.dtype, op.result.shape, inner, widest)
                ring = Ring(tensor.name, tile, Vectors(layout, width), options.threads, options.stages, pipelined=True)
                op.attrs["ring"], op.result.type = ring, replace(op.result.type, storage=ring.storage)
    return any(loop.has_rings() for loop in plain)


def pipeline_cp_async(program: Program, options: Options) -> bool:
    fence = any(op.name == "dot" and op.attrs["mma"].async_instruction for op in program.body.walk())
    found = {loop: [op for op in loop.body.ops if op.name == "load" and "ring" in op.attrs] for loop in loops(program)}
    if not any(found.values()):
        return False
    early = [loop for loop, loads in found.items() if _takes_indices_early(loop, loads)]
    gathers.give_own_indices(program, [op for loop in early for op in found[loop]])
    for loop, loads in found.items():
        if loads:
            _pipeline(loop, loads, fence)
    for loop in early:
        gathers.prefetch_indices(loop)
    remove_dead(program.body)
    return True


def _takes_indices_early(loop: Loop, loads: list[Op]) -> bool:
    """Without a dot, a multiprocessor has enough warps to cover the wait for them. With one, registers are scarce."""
    indices = {(x, op.attrs["ring"].copy.layout.collapse(x.shape)) for op in loads for x in op.operands if x.shape}
    few = sum(layout.count for _, layout in indices) <= _MOST_INDICES
    return few and any(op.name == "dot" for op in loop.body.walk())


def _pipeline(loop: Loop, loads: list[Op], fence: bool) -> None:
    body, lead = loop.body, loads[0].attrs["ring"]

    def fetch(b: Rewriter, step: Value) -> None:
        wanted = b.apply("lt", step, loop.count)
        clamped = integers.assume(b.apply("maximum", loop.clamp(b, step), 0), 0)
        operands = iter(loop.at_step(b, [value for op in loads for value in op.operands], clamped))
        for op in loads:
            b.location = op.location
            b.define("async_copy", [*(next(operands) for _ in op.operands), step, wanted], **op.attrs)
        b.define("commit", [], ring=lead)

    with loop.before() as b:
        for i, (x, place) in enumerate(zip(loop.op.operands[1:], loop.op.results, strict=True), 1):
            if x.shape:  # made before the copies start, so that any scratch that it needs can overlap the rings
                loop.op.operands[i] = b.define("convert_layout", [x], like(x, place.type.layout)).result
        b.define("acquire", [], ring=lead)  # an earlier run of this loop may still be reading
        with b.when(loop.has_steps(b)):
            for step in range(lead.stages - 1):
                fetch(b, b.constant(step, loop.count.dtype))
    with loop.after() as b:
        b.define("wait", [], ring=lead, pending=0)
    body.ops = [op for op in body.ops if op not in loads]
    with loop.inserting(body, 0) as b:
        b.define("wait", [], ring=lead, pending=lead.stages - 2)
        b.define("acquire", [], ring=lead, fence=fence)
        later = b.apply("add", loop.index, lead.stages - 1)
        for op in loads:
            b.define("slot_tile", [loop.index], op.result, ring=op.attrs["ring"])
    # Copies are best issued when the tensor cores have work. Warp-wide instructions give them some at once.
    dots = [op for op in body.ops if op.name == "dot"]
    behind = dots and all(op.attrs["mma"].instruction for op in dots)
    with loop.inserting(body, body.ops.index(dots[0]) + 1 if behind else len(b.block.ops)) as b:
        fetch(b, later)
