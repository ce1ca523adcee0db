"""Separates a loop that reads its running totals, as a `cumsum` does, into two that can be split.

The first only makes the totals. In the second, a part starts from the total of the parts before it.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from pantile.compiler.analysis.accumulators import recognise
from pantile.compiler.analysis.algebra import Doubtful
from pantile.ir.core import Block, Op, Value
from pantile.ir.dead_code import lasts, remove_dead
from pantile.ir.flow import Flow, controls
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, clone_ops, substitute


def separate_totals(program: Program, home: Block, loop: Op) -> Op | None:
    """Puts the loop that makes the totals in front, and gives it. They become the last values that `loop` carries.

    It changes nothing if no total that the steps read is only accumulated.
    """
    flow, params = Flow(Block(ops=[loop])), loop.blocks[0].params[1:]

    def places_behind(values: Collection[Value]) -> set[int]:
        sources = flow.before(values)
        return {place for place, param in enumerate(params) if param in sources}

    effects = [(op, around) for op, around in loop.blocks[0].nested() if lasts(op.name)]
    read = places_behind([x for op, around in effects for x in (*op.operands, *controls(*around))])
    for place, param in enumerate(params):
        if not _accumulates(program, _only(loop, needed := places_behind([param]))):
            read |= needed - {place}
    running, totals = sorted(read), _only(loop, read)
    if not running or len(totals.results) > len(running) or not _accumulates(program, totals):
        return None
    if _reads_what_it_wrote(loop, flow, running):
        return None
    substitute(program.body, dict(zip((loop.results[place] for place in running), totals.results, strict=True)))
    order = [*(place for place in range(len(params)) if place not in read), *running]
    for values in (loop.operands, loop.blocks[0].params, loop.blocks[0].yields, loop.results):
        values[-len(order) :] = [values[place - len(order)] for place in order]
    home.ops.insert(home.ops.index(loop), totals)
    return totals


def _only(loop: Op, places: Collection[int]) -> Op:
    """A copy that does nothing but carry the values at these places, which must depend on no others."""
    (copy,) = clone_ops([loop], {})
    for block in blocks(copy.blocks[0]):
        block.ops = [op for op in block.ops if not lasts(op.name)]
    use = replace(loop, name="print", operands=[copy.results[place] for place in places], results=[], blocks=[])
    remove_dead(Block(ops=[copy, use]))
    return copy


def _accumulates(program: Program, loop: Op) -> bool:
    try:
        recognise(program, loop)
    except Doubtful:
        return False
    return True


def _reads_what_it_wrote(loop: Op, flow: Flow, places: Collection[int]) -> bool:
    """Whether a total may depend on a write of its own step, which the first loop leaves out."""
    (body,) = loop.blocks
    sources, written = flow.before(body.yields[place] for place in places), set[str]()
    writes = {op.attrs["tensor"] for op in body.walk() if lasts(op.name) and "tensor" in op.attrs}
    for op, around in body.nested():
        tensor, repeats = op.attrs.get("tensor"), any(outer.name != "if" for outer in around)
        if lasts(op.name) and tensor:
            written.add(tensor)
        if tensor in (writes if repeats else written) and sources.intersection(op.results):
            return True
    return False
