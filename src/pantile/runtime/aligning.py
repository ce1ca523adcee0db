"""Finds the misaligned operands of a large GEMM. A copy with aligned rows costs less than loading them by elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from pantile.ir.core import Op, Value
from pantile.ir.flow import closure
from pantile.ir.program import ALIGNMENT, Program
from pantile.runtime.array import Array, padded

_LEAST_USES = 256  # of each element
_LEAST_PRODUCTS = 1 << 28  # fewer take no longer than a launch
_LEAST_ELEMENTS = 1 << 12


def is_misaligned(array: Array) -> bool:
    """Whether it has rows that are worth a copy, and that do not all start on a multiple of 16 bytes."""
    axes = [(size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    rows = [size for size, stride in axes if stride == 1]
    is_off = not array.aligned or any(stride * array.dtype.bytes % ALIGNMENT for _, stride in axes if stride != 1)
    is_whole = all(stride for _, stride in axes) and array.size >= _LEAST_ELEMENTS
    return is_off and is_whole and len(rows) == 1 and rows[0] * array.dtype.bytes >= 2 * ALIGNMENT


def much_used(program: Program, sizes: Mapping[str, int]) -> Iterator[str]:
    """The tensors that are only read, and whose tiles a loop's dots take in many programs."""
    dots = [op for op, around in program.body.nested() if op.name == "dot" and around]
    made = closure((x for op in dots for x in op.operands[:2]), _sources)
    for name in {x.op.attrs["tensor"] for x in made if x.op and x.op.name == "load" and len(x.shape) > 1}:
        tensor = program.tensors[name]
        uses = math.prod(sizes[axis.dim] for axis in program.grid if axis.tile > 1 and axis.dim not in tensor.dims)
        products = uses * math.prod(sizes[dim] for dim in tensor.dims)
        if not tensor.writable and uses >= _LEAST_USES and products >= _LEAST_PRODUCTS:
            yield name


def _sources(value: Value) -> list[Value]:
    op: Op | None = value.op
    return op.operands if op and op.name not in ("load", "dot") and not op.blocks else []


def aligned_copy(array: Array) -> Array:
    inner = next(axis for axis, stride in enumerate(array.strides) if stride == 1 and array.shape[axis] > 1)
    rows = array.movedim(inner, -1)
    return Array._copy(rows, padded(rows.shape, rows.dtype)).movedim(-1, inner)
