"""Longer tiles for the whole dimensions that are too short for a matrix instruction, such as a group's few heads."""

from __future__ import annotations

from collections.abc import Mapping

from pantile.compiler.scheduler import Trace
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import is_exact
from pantile.targets import Target


def padded_wholes(trace: Trace, given: Mapping[str, int], target: Target) -> dict[str, int]:
    """Only those of which no line of the kernel could tell the tile's size."""
    traced = trace(given)
    tiling, found = traced.tiling, dict[str, int]()
    seen = {*given, *traced.tiles, *(use.tile for use in tiling.uses), *(pick.origin.dim for pick in tiling.picks)}
    for op in traced.program.body.walk():
        if op.name.endswith("dot") and not is_exact(op):
            dtypes = op.operands[0].dtype, op.operands[1].dtype
            instruction = next((each for each in target.mma if each.dtypes == dtypes), target.mma[0])
            for axis, least in zip(
                (*op.result.type.axes[-2:], op.operands[0].type.axes[-1]), instruction.shape, strict=True
            ):
                if axis.name in traced.wholes and axis.name not in seen and axis.size % least:
                    found[axis.name] = max(-(-axis.size // least) * least, found.get(axis.name, 0))
    try:
        trace({**found, **given})
    except CompileError:  # it meets an axis of a fixed size
        return {}
    return found
