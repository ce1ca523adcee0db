"""A launch's kernel with its long loops cut short, so that simulating it takes the same time at any size.

The loops are cut in the traced program, which is then compiled again. That keeps producers and consumers in step.
"""

from __future__ import annotations

from collections.abc import Mapping

from pantile.ir.core import Block, Op
from pantile.ir.errors import CompileError, Location
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, clone
from pantile.runtime.compiled import Compiled
from pantile.tools.profile import work
from pantile.tools.profile.launches import Launch

MOST_STEPS = 8

Scales = dict[Location | None, float]
"""For each line in a loop that was cut, how many times as often it really runs."""


def shortened(launch: Launch) -> tuple[Program, Scales]:
    """The lowered program. That of a thread-level kernel is left whole, since its steps may wait for each other."""
    kernel = launch.kernel
    cuts = work.cuts(launch, MOST_STEPS) if kernel.program.threads is None else {}
    if not cuts:
        return kernel.lowered_program, {}
    program = clone(kernel.program)
    long = {copy for copy, op in zip(program.body.walk(), kernel.program.body.walk(), strict=True) if op in cuts}
    rewriter = Rewriter(program)
    for loop in rewriter.before_each(program.body, ("for",)):
        if loop in long:
            count = loop.operands[0]
            loop.operands[0] = rewriter.apply("minimum", count, MOST_STEPS)
    try:
        lowered = Compiled(program, kernel.schedule, kernel.target).lowered_program
    except CompileError:  # the schedule rests on a count that the compiler knew
        return kernel.lowered_program, {}
    return lowered, _scales(kernel.program.body, cuts, 1.0)


def _scales(block: Block, cuts: Mapping[Op, float], scale: float) -> Scales:
    scales = {op.location: scale for op in block.ops if scale > 1}
    for op in block.ops:
        for inner in op.blocks:
            scales |= _scales(inner, cuts, scale * cuts.get(op, 1))
        if op in cuts:  # its own line has only what is done around it, such as storing a split's partials
            scales[op.location] = scale
    return scales
