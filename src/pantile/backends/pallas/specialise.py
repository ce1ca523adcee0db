"""Fixes a program's sizes, as JAX's shapes are fixed, and makes its grid the outermost loop.

With the sizes known, ranges show which tiles are whole and which starts are aligned, so most masks go.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from pantile.compiler.instrument import checking
from pantile.compiler.tile import masks
from pantile.ir import integers
from pantile.ir.core import Block, Facts, Op, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import Rewriter, clone, substitute


def specialise(traced: Program, sizes: Mapping[str, int]) -> Program:
    program = clone(checking.for_chips(traced))
    masks.insert_masks(program)
    body, program.body = program.body, Block()
    b, counts = Rewriter(program), [axis.count(sizes) for axis in program.grid]

    def run(number: Value) -> None:
        number.name, b.location = "program", None
        rounds = (b.apply("floordiv", number, max(math.prod(counts[i + 1 :]), 1)) for i in range(len(counts)))
        position = [b.apply("mod", each, max(count, 1)) for each, count in zip(rounds, counts, strict=True)]
        _fold(b, body, position, sizes)
        b.keep(*body.ops)
        b.location = None  # the grid's loop belongs to no line

    b.loop(b.constant(math.prod(counts)), (), run, dim="grid")
    remove_dead(program.body)
    return program


def _fold(b: Rewriter, body: Block, position: Sequence[Value], sizes: Mapping[str, int]) -> None:
    same: dict[Value, Value] = {}
    for op in b.before_each(body, OPS):
        op.operands = [same.get(value, value) for value in op.operands]
        if op.name == "mask" or "index" in op.attrs:
            _drop_whole_extents(op)
        if op.name == "for":
            op.blocks[0].params[0].facts = Facts(0, max(integers.facts(op.operands[0]).high - 1, 0))
        elif op.name == "print":
            op.operands[:0], op.attrs["message"] = position, op.attrs["message"].headed(b.program)
        elif op.name == "size":
            same[op.result] = b.constant(sizes[op.attrs["dim"]], op.result.dtype)
        elif op.name == "program_index":
            same[op.result] = b.cast(position[op.attrs["axis"]], op.result.dtype)
            same[op.result].name = same[op.result].name or op.result.name
        elif op.name == "mask" and not op.attrs["cut"]:
            same[op.result] = op.operands[0]
        elif OPS[op.name].elementwise and (equal := _settle(b, op)) and equal.type == op.result.type:
            same[op.result] = equal
    substitute(body, same)


def _drop_whole_extents(op: Op) -> None:
    shape = (op.result if op.name == "mask" else masks.accessed(op)).shape
    extents = masks.extents(op)
    kept = {axis: extent for axis, extent in extents.items() if integers.facts(extent).low < shape[axis]}
    op.operands = [*op.operands[: len(op.operands) - len(extents)], *kept.values()]
    op.attrs["cut"] = tuple(kept)


def _settle(b: Rewriter, op: Op) -> Value | None:
    """Narrows what is known of an elementwise op's result, and gives a simpler value that equals it."""
    result = op.result
    if result.dtype.is_integer and not result.shape:
        known, derived = integers.facts(result), integers.derive(op.name, op.operands, result.dtype)
        if derived and max(known.low, derived.low) <= min(known.high, derived.high):  # or else it is never reached
            known = integers.facts(integers.assume(result, derived.low, derived.high, derived.divisor))
        if known.low == known.high:
            return b.constant(known.low, result.dtype)
    return b.simplify(op.name, op.operands, result.type)
