"""Making, joining, multiplying, reducing and scanning tiles."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

from pantile.ir import integers
from pantile.ir.core import UNIT, Axis
from pantile.ir.dtypes import DType, float32, int32
from pantile.language import origins, tiles
from pantile.language.context import current, error, tile_level
from pantile.language.origins import Blame, origin_of
from pantile.language.promotion import common, promote
from pantile.language.scaling import scaled
from pantile.language.spans import Span, span
from pantile.language.tiles import Operand, Tile, as_tile, axis_of, kind_of, static

Size = Span | str | int
Axes = int | tuple[int, ...] | None


def _axis(entry: Any) -> Axis:
    if isinstance(entry, Span | str):
        return (span(entry) if isinstance(entry, str) else entry)._axis()
    if not isinstance(entry, int) or entry < 1:
        raise error(f"a shape is made of spans, dimension names and positive compile-time integers, got {entry!r}")
    return origins.sized(entry)


def full(shape: Size | Sequence[Size], value: Operand, dtype: DType | None = None) -> Tile:
    """A tile of `value`, which broadcasts. An axis is a span, the name of a whole dimension, or an integer."""
    axes = tuple(_axis(entry) for entry in (shape if isinstance(shape, tuple | list) else [shape]))
    if current().threaded and len(axes) > 1:
        raise error("a thread's value is a scalar or a vector")
    tile = as_tile(value, None if dtype is None else tiles.check_dtype(dtype))
    tiles.check_names(axes, tile._axes)
    own = (UNIT,) * (len(axes) - tile.ndim) + tile._axes
    if len(own) > len(axes) or builtins.any(x != UNIT and x.size != y.size for x, y in zip(own, axes, strict=True)):
        raise error(f"{tile!r} does not broadcast to {[axis.size for axis in axes]}")
    return tiles.spread(tile, tiles.meet(axes, own))


def zeros(shape: Size | Sequence[Size], dtype: DType = float32) -> Tile:
    """A tile of zeros, with a shape as for `full`."""
    return full(shape, 0, dtype)


def full_like(x: Tile, value: Operand, dtype: DType | None = None) -> Tile:
    """A tile of the scalar `value` that is live where x is, with x's dtype unless another is given."""
    like = as_tile(x)
    fill = as_tile(value, tiles.check_dtype(dtype or like.dtype))
    if fill.ndim:
        raise error(f"full_like needs a scalar to fill with, got {fill!r}")
    return tiles.spread(fill, like._axes)


def arange(size: Size) -> Tile:
    """0, 1, 2 and so on as int32, along one axis as for `full`. A span's own positions are `span.index`."""
    axis = _axis(size)
    current().note(origin_of(axis), Blame.MEASURED, "this counts from 0 in each tile of {}, unlike span.index")
    return tiles.iota(axis)


def concatenate(parts: Sequence[Operand], axis: int = 0) -> Tile:
    """Joins tiles along an axis, on which only the last may be partly live. At the thread level scalars join too."""
    if not isinstance(parts, tuple | list) or not parts:
        raise error(f"concatenate needs a list of tiles, got {parts!r}")
    dtype = common([kind_of(part) for part in parts])
    items, context = [as_tile(part, dtype) for part in parts], current()
    if context.threaded:
        values = [item._value for item in items]
        return Tile(context.builder.take(values, range(builtins.sum(value.type.count for value in values))))
    axis = axis_of(items[0], axis)
    others = [(*item._axes[:axis], UNIT, *item._axes[axis + 1 :]) for item in items if item.ndim == items[0].ndim]
    tiles.check_names(others[0], *(each for each in others if origins.spelled(each) != origins.spelled(others[0])))
    if len({(item.ndim, item.shape[:axis], item.shape[axis + 1 :]) for item in items}) > 1:
        raise error(f"cannot join {' and '.join(str(list(item.shape)) for item in items)} along axis {axis}")
    groups = [list(item._axes) for item in items]
    *leading, last = [group.pop(axis) for group in groups]
    if builtins.any(each.extent is not None for each in leading):
        raise error(f"only the last tile may be partly live along axis {axis}; use .pad(0, {axis}) on the others")
    for each in (*leading, last):
        context.note(origin_of(each), Blame.ARRANGED, "this lays one tile of {} end to end with another")
    before, axes = builtins.sum(each.size for each in leading), list(tiles.meet(*groups))
    axes.insert(axis, tiles.make_axis(before + last.size, None if last.extent is None else Tile(last.extent) + before))
    return tiles.derived("concatenate", items, axes, axis=axis) if leading else items[0]


def dot(
    a: Tile,
    b: Tile,
    acc: Operand | None = None,
    *,
    precision: str = "exact",
    a_scale: Tile | None = None,
    b_scale: Tile | None = None,
    block: int | None = None,
) -> Tile:
    """`a @ b + acc` for two matrices of one dtype, summed in float32 or int32 over the inner elements live in both.

    Axes before the last two are a batch, and broadcast as in NumPy's `matmul`.
    `precision="tf32"` lets float32 operands be rounded to 11 bits, for the tensor cores.

    `a_scale` and `b_scale` are shaped like their operands, with one scale for each `block` inner elements: by default
    32 for `float8_e8m0fnu` (MX) and 16 for `float8_e4m3fn` (NVFP4). Each operand is then FP4, FP8 or bfloat16.
    """
    if a_scale is not None or b_scale is not None:
        a, b = scaled(a, a_scale, -1, block, "a"), scaled(b, b_scale, -2, block, "b")
    elif block is not None:
        raise error("block is for a dot with a_scale or b_scale")
    return tiles.dot(a, b, acc, precision)


def _reduce(kind: str, x: Operand, axis: Axes, keepdims: bool) -> Tile:
    tile = as_tile(x, promote([kind_of(x)]))
    given = range(tile.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted({axis_of(tile, each) for each in given}, reverse=True)
    if current().threaded:
        while axes and tile.ndim:
            half, odd = divmod(tile.shape[0], 2)
            pairs = tiles.binary(kind, tile[:half], tile[half : 2 * half])
            tile = concatenate([pairs, tile[-1]]) if odd else pairs
        return tile
    for each in axes:
        tile = tiles.reduced(kind, tile, each)
    return tile if keepdims else tiles.reshaped(tile, [x for i, x in enumerate(tile._axes) if i not in axes])


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """The sum of the live elements along one axis, several or all; 0 if there are none."""
    return _reduce("add", x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """The greatest live element, or NaN if one is; -inf or the least integer if there are none."""
    return _reduce("maximum", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """The least live element, or NaN if one is; inf or the greatest integer if there are none."""
    return _reduce("minimum", x, axis, keepdims)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """Whether some live element is true."""
    return max(tiles.truth(x), axis, keepdims) > 0


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tile:
    """Whether every live element is true."""
    return min(tiles.truth(x), axis, keepdims) > 0


def _first(hits: Tile, axis: int, keepdims: bool) -> Tile:
    size = hits.shape[axis]
    first = min(tiles.select(hits, tiles.positions(hits, axis), size), axis, keepdims)
    return Tile(integers.assume(tiles.select(first < size, first, 0).astype(int32)._value, 0, size - 1))


def argmax(x: Tile, axis: int = -1, keepdims: bool = False) -> Tile:
    """The position in the tile of the greatest live element. NaN is greatest, ties go low, and no element gives 0."""
    tile = as_tile(x)
    axis = axis_of(tile, axis)
    hits = tile == max(tile, axis, True)
    return _first(hits | (tile != tile) if tile.dtype.is_float else hits, axis, keepdims)


def argmin(x: Tile, axis: int = -1, keepdims: bool = False) -> Tile:
    """The position in the tile of the least live element, in the order that `argmax` uses."""
    tile = as_tile(x)
    axis = axis_of(tile, axis)
    numbers = tiles.select(tile != tile, math.inf, tile) if tile.dtype.is_float else tile
    return _first(tile == min(numbers, axis, True), axis, keepdims)


def _running(what: str, kind: str, x: Tile, axis: int, reverse: bool) -> Tile:
    tile_level(f"a running {what}")
    tile = as_tile(x, promote([kind_of(x)]))
    attrs = {"kind": kind, "axis": axis_of(tile, axis), "reverse": bool(static(reverse, "reverse"))}
    current().note(origin_of(tile._axes[axis]), Blame.REDUCED, f"this running {what} restarts in each tile of {{}}")
    return tiles.derived("scan", [tile], tile._axes, **attrs)


def cumsum(x: Tile, axis: int = -1, *, reverse: bool = False) -> Tile:
    """The inclusive running sum along an axis, from its last live element if `reverse`."""
    return _running("sum", "add", x, axis, reverse)


def cumprod(x: Tile, axis: int = -1, *, reverse: bool = False) -> Tile:
    """The inclusive running product, as for `cumsum`."""
    return _running("product", "mul", x, axis, reverse)
