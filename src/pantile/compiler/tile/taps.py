"""Marks the loads that are shifted or strided along their tensor's rows, as the taps of a stencil or a pooling are.

A thread reads the aligned vectors that cover its elements, and picks those in registers. Taps that meet the same
vector share it, so a tensor that has one such load has all of its loads marked. It must only be read: a vector holds
more than was asked for.
"""

from __future__ import annotations

from pantile.compiler.options import Options
from pantile.ir import integers
from pantile.ir.core import Op, Value
from pantile.ir.dtypes import bool_, int32
from pantile.ir.program import ALIGNMENT, Program, Stride

_LONGEST_STEP = 4  # past which most of a vector would be thrown away
_FARTHEST = 1 << 20  # of a shift, so that positions can be compared in 32 bits


def mark_taps(program: Program, options: Options) -> bool:
    loads = [op for op in program.body.walk() if op.name == "load" and _may_be_tap(op, program)]
    tapped = {op.attrs["tensor"] for op in loads if _is_off_vectors(op, program)}
    for op in loads:
        if op.attrs["tensor"] in tapped:
            op.attrs["tap"] = program.tensors[op.attrs["tensor"]].strides.index(Stride.UNIT)
    return bool(tapped)


def split_shift(start: Value) -> tuple[Value | None, int]:
    """A position as another, or None for 0, plus a small constant."""
    shift = 0
    while (op := start.op) and op.name in ("add", "sub") and (more := op.operands[1].constant) is not None:
        if abs(more) + abs(shift) > _FARTHEST:
            break
        start, shift = op.operands[0], shift + (more if op.name == "add" else -more)
    if start.constant is not None and abs(start.constant) + abs(shift) <= _FARTHEST:
        return None, shift + start.constant
    return start, shift


def _may_be_tap(op: Op, program: Program) -> bool:
    tensor, index = program.tensors[op.attrs["tensor"]], op.attrs["index"]
    if tensor.writable or tensor.dtype is bool_ or tensor.strides.count(Stride.UNIT) != 1 or "ring" in op.attrs:
        return False
    along_rows = index[tensor.strides.index(Stride.UNIT)]
    reaches = (entry.step * op.result.shape[entry.axis] for entry in index if entry.kind == "span")
    is_narrow = program.index_dtype is int32 and all(x.dtype is int32 or x.shape for x in op.operands)
    return along_rows.kind == "span" and along_rows.step <= _LONGEST_STEP and is_narrow and max(reaches) <= _FARTHEST


def _is_off_vectors(op: Op, program: Program) -> bool:
    tensor = program.tensors[op.attrs["tensor"]]
    dim, vector = tensor.strides.index(Stride.UNIT), ALIGNMENT // tensor.dtype.bytes
    entry = op.attrs["index"][dim]
    is_shifted = split_shift(op.operands[dim])[1] % vector or not entry.inside
    is_off = entry.step > 1 or (is_shifted and not integers.is_multiple(op.operands[dim], vector))
    return bool(is_off) and op.result.shape[entry.axis] >= vector
