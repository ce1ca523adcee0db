"""Chooses the loads that the computing threads themselves copy to shared memory ahead of time.

This is the pipeline of a target that has asynchronous copies and no loading warp, and of gathers, which the tensor
copy engine cannot make. Each step starts the copies of a later one, so it suits only loads that are not conditional.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pantile.compiler.analysis.dependence import Dependence
from pantile.compiler.layout.coalescing import coalesced, contiguous_axis, is_aligned
from pantile.compiler.mma.selection import Product
from pantile.compiler.pipeline.prefetch import early_loads
from pantile.compiler.pipeline.rings import granule, operand_uses
from pantile.compiler.rewrite import slice_for, users
from pantile.compiler.tile.masks import extents
from pantile.ir import integers
from pantile.ir.core import Op
from pantile.ir.layout import Layout
from pantile.ir.program import ALIGNMENT, Program, Stride
from pantile.ir.shared_tile import SharedTile


@dataclass(eq=False)
class Stream:
    """Threads copy their part of the tile, as `layout` gives it, `width` elements at a time."""

    tile: SharedTile
    layout: Layout
    width: int


def choose(
    program: Program, products: Mapping[Op, Product], taken: Collection[Op], count: int, warp: int
) -> dict[Op, Stream]:
    dependence, used = Dependence(program), users(program.body)
    streams = {}
    for loop in program.body.walk():
        loads = early_loads(loop, program, dependence)
        if not loads or any(op in taken for op in loop.blocks[0].walk()):
            continue
        addressing = slice_for(loop.blocks[0], [value for op in loads for value in op.operands])
        for op in loads:
            tensor = program.tensors[op.attrs["tensor"]]
            inner, layout = contiguous_axis(op, tensor), coalesced(op, tensor, count, warp)
            if inner is None or not is_aligned(tensor) or op in addressing:
                continue
            width = math.gcd(layout.run(inner), ALIGNMENT // tensor.dtype.bytes, _edges(op, program, inner))
            if width * tensor.dtype.bytes >= 4:
                widest = granule(operand_uses(op, used, products), inner)
                streams[op] = Stream(SharedTile.swizzled(tensor.dtype, op.result.shape, inner, widest), layout, width)
    return streams


def _edges(op: Op, program: Program, inner: int) -> int:
    """A number that divides every place along a row where what the load reads can begin or end."""
    tensor, index = program.tensors[op.attrs["tensor"]], op.attrs["index"]
    if any(e.kind == "gather" and x.shape and x.shape[inner] > 1 for e, x in zip(index, op.operands, strict=False)):
        return 1
    dim, cut = tensor.strides.index(Stride.UNIT), extents(op)
    edges = [integers.facts(value).divisor for value in (op.operands[dim], *([cut[inner]] if inner in cut else []))]
    return math.gcd(*edges, 0 if index[dim].inside else program.dims[tensor.dims[dim]])
