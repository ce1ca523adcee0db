"""Other tiles than their buckets for very short whole dimensions, such as a group's few heads or a pixel's colours."""

from __future__ import annotations

from collections.abc import Container, Mapping

from pantile.compiler.scheduler import Trace
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import is_exact
from pantile.ir.program import Program, Stride
from pantile.targets import Target


def resized_wholes(trace: Trace, given: Mapping[str, int], target: Target) -> dict[str, int]:
    """Only those of which no line of the kernel could tell the tile's size."""
    traced = trace(given)
    tiling, program = traced.tiling, traced.program
    seen = {*given, *traced.tiles, *(use.tile for use in tiling.uses), *(pick.origin.dim for pick in tiling.picks)}
    threes = {name for name, whole in traced.wholes.items() if (whole.tile, whole.exact) == (4, False)} - seen
    found = dict.fromkeys(threes - _in_fours(program), 3) | _padded(program, traced.wholes.keys() - seen, target)
    try:
        trace({**found, **given})
    except CompileError:  # it meets an axis of a fixed size
        return {}
    return found


def _in_fours(program: Program) -> set[str | None]:
    """A thread holds all of a tile of three, so stores along one would fill no sector. Sorts and dots want four."""
    found: set[str | None] = set()
    for op in program.body.walk():
        if op.name in ("store", "atomic"):
            tensor = program.tensors[op.attrs["tensor"]]
            found.update(dim for dim, stride in zip(tensor.dims, tensor.strides, strict=True) if stride is Stride.UNIT)
        elif op.name.endswith("dot") or op.name == "sort":
            found.update(axis.name for value in op.operands for axis in value.type.axes)
    return found


def _padded(program: Program, names: Container[str], target: Target) -> dict[str, int]:
    """Those that are too short for a matrix instruction."""
    found: dict[str, int] = {}
    for op in program.body.walk():
        if op.name.endswith("dot") and not is_exact(op):
            dtypes = op.operands[0].dtype, op.operands[1].dtype
            instruction = next((each for each in target.mma if each.dtypes == dtypes), target.mma[0])
            for axis, least in zip(
                (*op.result.type.axes[-2:], op.operands[0].type.axes[-1]), instruction.shape, strict=True
            ):
                if axis.name and axis.name in names and axis.size % least:
                    found[axis.name] = max(-(-axis.size // least) * least, found.get(axis.name, 0))
    return found
