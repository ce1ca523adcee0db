"""Gives a traced program one more dimension, along which its programs are independent."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from pantile.ir import integers
from pantile.ir.builder import Builder
from pantile.ir.core import Block, Type, Value
from pantile.ir.dtypes import int32, int64
from pantile.ir.errors import CompileError
from pantile.ir.ops.tile import Index
from pantile.ir.program import NARROW_LIMIT, GridAxis, Program, Stride, TensorParam
from pantile.ir.verifier import verify

_BY_INDEX = frozenset({"load", "store", "atomic"})
_BY_OFFSET = frozenset({"load_global", "store_global", "atomic_global", "copy_async"})  # the first operand is a base


def add_batch(program: Program, dim: str, tensors: Mapping[str, TensorParam]) -> None:
    """Makes `dim` the slowest axis of the grid, and the first of these tensors, which are given as they will be."""
    ops, prologue = [*program.body.walk()], Block()
    program.grid.insert(0, GridAxis(dim, 1))
    for name, whole in tensors.items():
        own = program.tensors[name]
        own = replace(own, strides=whole.strides, aligned=whole.aligned, grain=whole.grain)
        program.tensors[name] = replace(own, dims=(dim, *own.dims))
    builder = Builder(program)
    builder.block = prologue
    position = builder.value("program_index", (), Type(program.index_dtype), axis=0)
    integers.assume(position, 0, NARROW_LIMIT if program.index_dtype is int32 else None)
    for op in ops:
        name = op.attrs.get("tensor", "")
        if op.name == "program_index" or (op.name == "stride" and name in tensors):
            op.attrs["axis"] += 1
        elif name not in tensors:
            continue
        elif op.name in _BY_INDEX:
            op.attrs["index"] = (Index("point", inside=True), *op.attrs["index"])
            op.operands.insert(0, position)
        elif op.name in _BY_OFFSET and op.operands[0].constant == 0:
            op.operands[0] = _offset(builder, position, tensors[name])
        else:
            raise CompileError(f"{op.name} cannot be given a batch dimension", op.location)
    program.body.ops[:0] = prologue.ops
    verify(program)


def _offset(builder: Builder, position: Value, tensor: TensorParam) -> Value:
    known = {Stride.ZERO: 0, Stride.UNIT: 1}.get(tensor.strides[0])
    stride = builder.value("stride", (), Type(int64), tensor=tensor.name, axis=0) if known is None else known
    return builder.apply("mul", builder.cast(position, int64), stride)
