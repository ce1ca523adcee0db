"""The operands of a block-scaled `dot`, as in the MX and NVFP4 formats."""

from __future__ import annotations

from typing import Any

from pantile.ir.core import UNIT, Type
from pantile.ir.dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu
from pantile.language import origins, tiles
from pantile.language.context import current, error, tile_level
from pantile.language.tiles import Tile, as_tile, static

_BLOCKS = {float8_e8m0fnu: 32, float8_e4m3fn: 16}


def scaled(operand: Any, scale: Any, axis: int, block: Any, name: str) -> Tile:
    """A `dot`'s operand `name` in bfloat16, times its scales if it has any. `axis` is its inner one, from the end."""
    tile_level("dot")
    x = as_tile(operand)
    if x.ndim < 2:
        raise error(f"dot needs two matrices, got {x!r}")
    if not (x.dtype is bfloat16 or (x.dtype.is_float and x.dtype.bytes == 1 and x.dtype is not float8_e8m0fnu)):
        raise error(f"a dot with scales takes FP4, FP8 or bfloat16, but {name} is {x.dtype}; convert it with astype")
    if scale is None:
        return x.astype(bfloat16)
    scales = as_tile(scale)
    if scales.dtype not in _BLOCKS:
        hint = "; if these are their bits, use bitcast" * scales.dtype.is_integer
        raise error(f"{name}_scale must be float8_e8m0fnu or float8_e4m3fn, got {scales.dtype}{hint}")
    if x.dtype is bfloat16 and scales.dtype is not float8_e8m0fnu:
        raise error(f"{name} is bfloat16, which only float8_e8m0fnu scales exactly; multiply it by its scales yourself")
    block = _BLOCKS[scales.dtype] if block is None else static(block, "block")
    if block < 1:
        raise error(f"block must be positive, got {block}")
    axis += x.ndim
    scales = _fitted(x, scales, axis, block, name)
    others = [UNIT if i == axis else each for i, each in enumerate(scales._axes)]
    tiles.check_names(x._axes, others)
    axes = tiles.meet(x._axes, others)
    type_ = Type(bfloat16, origins.plain(axes))
    return Tile(
        current().builder.value("block_scale", [x._value, scales._value], type_, axis=axis, block=block), axes=axes
    )


def _fitted(x: Tile, scales: Tile, axis: int, block: int, name: str) -> Tile:
    """The scales at x's rank. A whole dimension's tile may have room for more of them than x needs."""
    wanted = [-(-size // block) if i == axis else size for i, size in enumerate(x.shape)]
    fits = 2 <= scales.ndim <= x.ndim
    if fits:
        scales = tiles.with_rank(scales, x.ndim)
        inner, origin = scales.shape[axis], origins.origin_of(scales._axes[axis])
        fits = inner == wanted[axis] or (inner > wanted[axis] and origin is not None and origin.kind == "whole")
        fits &= all(own == UNIT or own.size == wanted[i] for i, own in enumerate(scales._axes) if i != axis)
    if not fits:
        raise error(
            f"{name} is {list(x.shape)} in blocks of {block}, so {name}_scale must be {wanted}, got "
            f"{list(scales.shape)}; load it by `k // {block}`, and transpose it as you do {name}"
        )
    return scales
