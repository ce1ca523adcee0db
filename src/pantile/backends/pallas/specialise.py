"""Fixes a program's sizes, as JAX's shapes are fixed, and makes its grid the outermost loop.

With the sizes known, ranges show which tiles are whole and which starts are aligned, so most masks go.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from pantile.compiler.instrument import checking
from pantile.compiler.tile import masks
from pantile.ir import integers
from pantile.ir.core import Block, Facts, Op, Type, Value
from pantile.ir.dead_code import remove_dead
from pantile.ir.dtypes import bool_, int32
from pantile.ir.ops.elementwise import COMPARISONS
from pantile.ir.program import Program
from pantile.ir.rewrite import clone


def specialise(traced: Program, sizes: Mapping[str, int]) -> Program:
    program = clone(checking.for_chips(traced))
    masks.insert_masks(program)
    _head_prints(program)
    _loop_over_grid(program, sizes)
    _Folder().block(program.body)
    remove_dead(program.body)
    return program


def _scalar(out: list[Op], name: str, *operands: Value, **attrs: int) -> Value:
    op = Op(name, list(operands), dict(attrs))
    op.results = [Value(Type(int32), op)]
    out.append(op)
    return op.result


def _head_prints(program: Program) -> None:
    head: list[Op] = []
    for op in (op for op in program.body.walk() if op.name == "print"):
        op.operands[:0] = [_scalar(head, "program_index", axis=axis) for axis in range(len(program.grid))]
        op.attrs["message"] = op.attrs["message"].headed(program)
    program.body.ops[:0] = head


def _loop_over_grid(program: Program, sizes: Mapping[str, int]) -> None:
    counts = [axis.count(sizes) for axis in program.grid]
    number, head = Value(Type(int32), name="program"), list[Op]()
    for op in program.body.walk():
        if op.name == "size":
            op.name, op.attrs = "constant", {"value": sizes[op.attrs["dim"]]}
        elif op.name == "program_index":
            axis = op.attrs["axis"]
            faster, count = (max(n, 1) for n in (math.prod(counts[axis + 1 :]), counts[axis]))
            rounds = _scalar(head, "floordiv", number, _scalar(head, "constant", value=faster))
            op.name, op.operands, op.attrs = "mod", [rounds, _scalar(head, "constant", value=count)], {}
    body, outer = Block([number], head + program.body.ops), list[Op]()
    total = _scalar(outer, "constant", value=math.prod(counts))
    program.body = Block(ops=[*outer, Op("for", [total], {"dim": "grid"}, blocks=[body])])


class _Folder:
    def __init__(self) -> None:
        self.same: dict[Value, Value] = {}

    def block(self, block: Block) -> None:
        for op in block.ops:
            op.operands = [self.same.get(value, value) for value in op.operands]
            if op.name == "for":
                count, index = integers.facts(op.operands[0]), op.blocks[0].params[0]
                index.facts = Facts(0, max(count.high - 1, 0))
            for inner in op.blocks:
                self.block(inner)
            if "cut" in op.attrs:
                _drop_whole_extents(op)
            if len(op.results) == 1 and not op.blocks:
                _settle(op)
                if (equal := _equal(op)) is not None and equal.type == op.result.type:
                    self.same[op.result] = equal
        block.yields = [self.same.get(value, value) for value in block.yields]


def _drop_whole_extents(op: Op) -> None:
    shape = (op.result if op.name == "mask" else masks.accessed(op)).shape
    extents = masks.extents(op)
    kept = {axis: extent for axis, extent in extents.items() if integers.facts(extent).low < shape[axis]}
    op.operands = [*op.operands[: len(op.operands) - len(extents)], *kept.values()]
    op.attrs["cut"] = tuple(kept)


def _settle(op: Op) -> None:
    """Narrows what is known of a scalar result, and makes the op a constant if one value is left."""
    result = op.result
    number: int | None = None
    if result.shape:
        return
    if op.name in COMPARISONS and op.operands[0].dtype.is_integer:
        number = integers.decide(op.name, *op.operands)
    elif result.dtype.is_integer:
        if op.name == "constant":
            result.facts = integers.of_numbers([op.attrs["value"]])
        elif (derived := integers.derive(op.name, op.operands, result.dtype)) is not None:
            known = integers.facts(result)
            if max(known.low, derived.low) <= min(known.high, derived.high):  # or else the code is never reached
                integers.assume(result, derived.low, derived.high, derived.divisor)
        known = integers.facts(result)
        if known.low == known.high:
            number, result.facts = known.low, integers.of_numbers([known.low])
    if number is not None:
        op.name, op.operands, op.attrs = "constant", [], {"value": number}


def _equal(op: Op) -> Value | None:
    """An operand that the result is sure to equal."""
    if op.name == "mask" and not op.attrs["cut"]:
        return op.operands[0]
    if op.name == "where" and op.operands[0].constant is not None:
        return op.operands[1 if op.operands[0].constant else 2]
    if len(op.operands) != 2 or op.result.dtype.is_float:
        return None
    a, b = op.operands
    if op.name in ("and", "or") and a.dtype is bool_:
        for fixed, other in ((a, b), (b, a)):
            if fixed.constant is not None:
                return other if bool(fixed.constant) == (op.name == "and") else fixed
    if op.name in ("minimum", "maximum"):
        for lesser, greater in ((a, b), (b, a)):
            if integers.facts(lesser).high <= integers.facts(greater).low:
                return lesser if op.name == "minimum" else greater
    if op.name == "mod" and integers.facts(a).low >= 0 and integers.facts(a).high < integers.facts(b).low:
        return a
    if (op.name, b.constant) in (("add", 0), ("sub", 0), ("mul", 1), ("floordiv", 1)):
        return a
    return b if (op.name, a.constant) in (("add", 0), ("mul", 1)) else None
