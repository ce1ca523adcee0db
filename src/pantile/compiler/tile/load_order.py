"""Issues the loads of a stretch of elementwise code together, so that their latencies overlap.

ptxas does that itself within a basic block. But a division, a root and a power have branches, and so has a load whose
vectors may straddle the end of its tensor.
"""

from __future__ import annotations

from itertools import groupby

from pantile.compiler.layout.blocked import contiguous_axis, longest_vector
from pantile.compiler.options import Options
from pantile.compiler.tile.masks import extents
from pantile.ir import integers
from pantile.ir.core import Block, Op
from pantile.ir.ops import OPS
from pantile.ir.program import Program
from pantile.ir.rewrite import blocks, slice_for

_MOST_WORDS = 64  # registers of a thread that the loads may fill
_BRANCHING = ("div", "sqrt", "pow", "sin", "cos")
_FREE = ("constant", "iota", "broadcast", "reshape", "transpose", "size", "argument", "program_index")


def group_loads(program: Program, options: Options) -> bool:
    changed = False
    for block in blocks(program.body):
        stretches = groupby(block.ops, lambda op: op.name in ("load", *_FREE) or OPS[op.name].elementwise)
        ops = [op for is_plain, some in stretches for op in (_ordered([*some], program, options) if is_plain else some)]
        changed |= ops != block.ops
        block.ops = ops
    return changed


def _ordered(ops: list[Op], program: Program, options: Options) -> list[Op]:
    large = [op for op in ops if op.result.type.count > options.threads or op.name == "pow"]
    loads = [op for op in large if op.name == "load" and "ring" not in op.attrs]
    between = large[large.index(loads[0]) : large.index(loads[-1])] if loads else []
    if not any(_branches(op, program) for op in between):
        return ops
    early: set[Op] = set()
    room = 4 * _MOST_WORDS * options.threads
    for load in loads:
        needed, size = slice_for(Block(ops=ops), load.results), load.result.type.count * load.result.dtype.bytes
        if size <= room and not any(op.name == "load" and op.result.shape for op in needed[:-1]):
            early.update(needed)
            room -= size
    return sorted(ops, key=lambda op: op not in early)


def _branches(op: Op, program: Program) -> bool:
    if op.name != "load":
        return op.name in _BRANCHING
    tensor = program.tensors[op.attrs["tensor"]]
    axis = contiguous_axis(op, tensor)
    extent = extents(op).get(axis) if axis is not None else None
    return extent is not None and not integers.is_multiple(extent, longest_vector(op, tensor))
