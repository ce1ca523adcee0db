"""The part of the language that lowers to a TPU."""

from __future__ import annotations

from pantile.ir import dtypes
from pantile.ir.core import Op
from pantile.ir.errors import CompileError
from pantile.ir.program import Program

DTYPES = (dtypes.bfloat16, dtypes.float32, dtypes.int8, dtypes.int32, dtypes.uint32, dtypes.bool_)

_MISSING = {
    "atomic": "a TPU has no atomics: let one program own each element, and add in a loop",
    "block_scale": "a TPU kernel has no block-scaled dot: multiply the operands by their scales",
    "sort": "a TPU kernel cannot sort: for a few greatest elements, repeat pt.argmax",
    "take_along_axis": "a TPU cannot gather within a tile, as take_along_axis and a slice with a step do",
    "scatter_add": "a TPU cannot scatter within a tile, as histogram does: compare with pt.arange(bins), and sum",
    "associative_scan": "a TPU kernel scans only with pt.cumsum and pt.cumprod",
    "associative_reduce": "a TPU kernel reduces only by sums, maxima and minima",
}


class OutsideSubset(CompileError):
    """A kernel does something that has no lowering to a TPU."""


def check_level(program: Program) -> None:
    if program.level == "thread":
        raise OutsideSubset(
            f"{program.name} is written at the thread level, and a TPU has no threads", program.location
        )


def check(program: Program) -> None:
    """Raises at the first line that is outside the subset."""
    for op in program.body.walk():
        if reason := _objection(op):
            raise OutsideSubset(reason, op.location or program.location)


def _objection(op: Op) -> str | None:
    if op.name in _MISSING:
        return _MISSING[op.name]
    for value in (*op.operands, *op.results):
        if value.dtype is dtypes.float16:
            return "a TPU has no float16: use bfloat16 or float32"
        if value.dtype not in DTYPES:
            return f"a TPU kernel cannot use {value.dtype}, only {', '.join(dtype.name for dtype in DTYPES)}"
        if len(value.shape) > 2:
            return f"on a TPU a tile has at most two axes, got {list(value.shape)}"
    for index in op.attrs.get("index", ()):
        if index.kind == "gather":
            return "a TPU cannot gather or scatter by a tile of indices: index with spans and scalars"
        if index.step != 1:
            return "a TPU cannot copy a strided span: pass a strided view of the tensor"
    if op.name == "reinterpret":
        return "a TPU cannot reinterpret a tile as elements of another width"
    if op.name == "reshape":
        before, after = op.operands[0].shape, op.result.shape
        if [size for size in before if size > 1] != [size for size in after if size > 1]:
            return f"on a TPU a reshape only adds or drops axes of one element, got {list(before)} to {list(after)}"
    if op.name == "dot" and op.operands[0].dtype not in (dtypes.bfloat16, dtypes.float32, dtypes.int8):
        return f"a TPU multiplies matrices of bfloat16, float32 or int8, got {op.operands[0].dtype}"
    return None
