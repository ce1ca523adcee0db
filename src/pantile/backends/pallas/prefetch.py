"""Finds the loads of a loop that can start a step early."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pantile.ir.core import Block, Op
from pantile.ir.program import Program
from pantile.ir.rewrite import inputs, slice_for


def early_loads(program: Program, loop: Op, is_scalar_load: Callable[[Op], bool]) -> tuple[list[Op], list[Op]]:
    """Those loads, and the ops of the loop that compute where they read.

    Such a load reads a tensor that is never written, at an address that depends only on the step, on values from
    outside the loop and on scalar memory. It may stand in a branch, since a copy is harmless wherever it points.
    """
    (body,) = loop.blocks
    ops = list(_in_branches(body))
    late = set(body.params[1:])
    for op in ops:
        inner = [op, *(each for block in op.blocks for each in block.walk())]
        scalar = all(
            is_scalar_load(each) if "tensor" in each.attrs else not any(value.shape for value in each.results)
            for each in inner
        )
        if not scalar or op.name == "if" or late & inputs(op):
            late.update(op.results)
    loads = [
        op
        for op in ops
        if op.name == "load"
        and not (is_scalar_load(op) or program.tensors[op.attrs["tensor"]].writable or late.intersection(op.operands))
    ]
    return loads, slice_for(Block(ops=ops), [value for op in loads for value in op.operands])


def _in_branches(block: Block) -> Iterator[Op]:
    for op in block.ops:
        for inner in op.blocks if op.name == "if" else ():
            yield from _in_branches(inner)
        yield op
