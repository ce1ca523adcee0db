"""Tile ops that a chip may have an instruction of its own for, and that mean something plain everywhere."""

from __future__ import annotations

from typing import Any

import numpy as np

from pantile.ir.core import UNIT, Op
from pantile.ir.dtypes import bfloat16, convert
from pantile.ir.ops.elementwise import broadcasts
from pantile.ir.ops.indexing import Array, Shape, cut
from pantile.ir.ops.registry import Effect, declare, require


@declare("tile", Effect.NONE, axis=int, block=int)
def block_scale(op: Op) -> None:
    """`block_scale(x, scales)`: x times a scale for each `block` elements along `axis`, in bfloat16.

    The other axes of `scales` broadcast. A scale that is not live counts as NaN. A `dot` of these is a scaled MMA.
    """
    (x, scales), axis = op.operands, op.attrs["axis"]
    require(op, op.result.dtype is bfloat16 and op.result.shape == x.shape, "a bfloat16 result like its first operand")
    require(op, scales.shape[axis] * op.attrs["block"] >= x.shape[axis], "a scale for each block")
    others = [(own, size) for i, (own, size) in enumerate(zip(scales.type.axes, x.shape, strict=True)) if i != axis]
    require(op, all(own == UNIT or own.size == size for own, size in others), "scales that broadcast")


@block_scale.meaning
def _block_scale(op: Op, shape: Shape, x: Array, scales: Array) -> Array:
    axis = op.attrs["axis"]
    factors = np.repeat(scales.astype(np.float32), op.attrs["block"], axis)
    lacking = [(0, max(shape[axis] - size, 0) * (i == axis)) for i, size in enumerate(factors.shape)]
    factors = np.pad(factors, lacking, constant_values=np.nan)
    return convert(cut(x, shape).astype(np.float32) * cut(factors, shape), bfloat16)


@declare("both", Effect.NONE, texts=tuple, dtypes=tuple, position=int)
def asm(op: Op) -> None:
    """`asm(portable, *operands)`: means `portable`, which a target with one of `texts` computes by that instead.

    `texts` has pairs of the targets that one is for, and inline assembly for one element. Its results have `dtypes`,
    and this is the one at `position`. Once lowered, an op has only its target's text.
    """
    require(op, all(broadcasts(value, op.result) for value in op.operands), "shapes that broadcast")
    require(op, op.operands[0].dtype is op.result.dtype, "a portable value of its own dtype")


@asm.meaning
def _asm(op: Op, portable: Any, *operands: Any) -> Any:
    return portable


asm.elementwise = True
