"""The gradient of an op's operand, given that of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pantile.ir.core import UNIT, Axis, Op, Value
from pantile.ir.dtypes import DType, bfloat16, float32
from pantile.ir.flow import closure
from pantile.language import arrays, derivatives, maths, tiles
from pantile.language.autodiff import along
from pantile.language.autodiff.activity import NotDerivable
from pantile.language.autodiff.regions import tile_start
from pantile.language.tiles import Operand, Tile, as_tile, select

_NAMES = {
    "associative_scan": "pt.scan",
    "associative_reduce": "pt.reduce",
    "reinterpret": "bitcast",
    "block_scale": "a dot with block scales",
}
_KEEPING_INFINITY = ("where", "pad", "add", "sub", "mul", "div", "neg", "cast", "broadcast", "reshape", "transpose")


class Gradient(NamedTuple):
    """The gradient of a value: a float tile of its shape, which is 0 wherever it is not live.

    If it is `masked`, an element that is 0 may stand for one that was never used, whose slope may not be finite.
    """

    tile: Tile
    masked: bool = False


def zeros(axes: Sequence[Axis]) -> Tile:
    return tiles.spread(as_tile(0.0), axes)


def filled(gradient: Gradient, axes: Sequence[Axis]) -> Gradient:
    """The gradient, live wherever these axes are."""
    tile, masked = gradient
    for position, axis in enumerate(axes):
        if tile._axes[position] != axis:
            tile, masked = tile.pad(0.0, position), True
    return Gradient(tiles.spread(tile, axes), masked)


def summed_to(gradient: Gradient, value: Value) -> Gradient:
    """The gradient of a value that was repeated to `gradient`'s shape."""
    (tile, masked), axes = gradient, value.type.axes
    for position in reversed(range(tile.ndim)):
        if (not axes or axes[position] == UNIT) and tile._axes[position] != UNIT:
            masked = masked or _may_be_empty(tile._axes[position])
            tile = tiles.reduced("add", tile.astype(float32), position)
    return Gradient(tile if axes else tiles.reshaped(tile, ()), masked)


def _may_be_empty(axis: Axis) -> bool:
    """Whether it is anything but a dimension or a tile of one."""
    length = found[0] if (found := tile_start(axis)) else axis.extent
    while length is not None and length.op is not None and length.op.name == "cast":
        length = length.op.operands[0]
    return length is not None and not length.constant and (length.op is None or length.op.name != "size")


def _holds_infinity(value: Value) -> bool:
    """Whether an infinite constant, as of a mask, reaches it through arithmetic that keeps one."""
    sources = closure([value], lambda x: x.op.operands if x.op and x.op.name in _KEEPING_INFINITY else ())
    return any(x.constant in (math.inf, -math.inf) for x in sources)


def scaled(gradient: Gradient, slope: Operand, overflows: bool = False) -> Gradient:
    """A slope that `overflows` is infinite where a later op, as in a sigmoid, has made the gradient 0."""
    tile, masked = gradient
    if not isinstance(slope, Tile):
        return gradient if slope == 1 else Gradient(tile * slope, masked)
    product, fixed = tile * slope, slope._value.constant
    if (masked or overflows or _holds_infinity(slope._value)) and (fixed is None or not math.isfinite(fixed)):
        product = select(tile == 0, 0.0, product)
    return Gradient(tiles.spread(product, tile._axes), masked)


def rounded(gradient: Gradient, slope: Tile, dtype: DType) -> Gradient:
    """The nearest gradient whose product with the slope is of this dtype. A slope of 0 or infinity changes nothing."""
    tile = gradient.tile.astype(float32)
    near = (tile * slope).astype(dtype) * (1 / slope)
    return Gradient(tiles.spread(select(maths.abs(near) < math.inf, near, tile), tile._axes), gradient.masked)


def _masked(like: Tile, chosen: Tile) -> Gradient:
    return Gradient(tiles.spread(chosen, like._axes), True)


def _where(op: Op, position: int, gradient: Gradient) -> Gradient:
    sides = (0.0, gradient.tile) if position == len(op.operands) - 1 else (gradient.tile, 0.0)
    return _masked(gradient.tile, select(derivatives.takes_first(op), *sides))


def _extremum(op: Op, position: int, gradient: Gradient) -> Gradient:
    """A tie is halved, but goes to a constant: `maximum(x, 0)` has slope 0 at 0."""
    own, other = (Tile(op.operands[i]) for i in (position, 1 - position))
    low, high = (own, other) if op.name == "maximum" else (other, own)
    tile = gradient.tile
    if _is_constant(other._value):
        return _masked(tile, select(low <= high, 0.0, tile))
    return _masked(tile, select(low < high, 0.0, select(low == high, tile * 0.5, tile)))


def _is_constant(value: Value) -> bool:
    op = value.op
    return op is not None and (op.name == "constant" or (op.name == "broadcast" and _is_constant(op.operands[0])))


def _same(op: Op, position: int, gradient: Gradient) -> Gradient:
    return gradient


def _cut_to(gradient: Gradient, value: Value) -> Gradient:
    axes = tiles.meet(gradient.tile._axes, value.type.axes)
    return Gradient(tiles.spread(gradient.tile, axes), gradient.masked)


def _pad(op: Op, position: int, gradient: Gradient) -> Gradient:
    x, tile = op.operands[0], gradient.tile.astype(float32)
    if position == 0:
        return _cut_to(gradient, x)
    return Gradient(tiles.derived("pad", [zeros(x.type.axes), tile], tile._axes), True)


def _reshape(op: Op, position: int, gradient: Gradient) -> Gradient:
    before, after = op.operands[0].type.axes, op.result.type.axes
    if [axis for axis in before if axis != UNIT] == [axis for axis in after if axis != UNIT]:
        kept = (own for own, axis in zip(gradient.tile._axes, after, strict=True) if axis != UNIT)
        axes = [axis if axis == UNIT else next(kept) for axis in before]
        return Gradient(tiles.reshaped(gradient.tile, axes), gradient.masked)
    tile, masked = filled(gradient, after)
    return Gradient(tiles.reshaped(tile, before), masked)


def _transpose(op: Op, position: int, gradient: Gradient) -> Gradient:
    order = op.attrs["order"]
    return Gradient(gradient.tile.transpose(*map(order.index, range(len(order)))), gradient.masked)


def _along(axes: Sequence[Axis], position: int, axis: Axis) -> tuple[Axis, ...]:
    return (*axes[:position], axis, *axes[position + 1 :])


def _slice(op: Op, position: int, gradient: Gradient) -> Gradient:
    axis, start, whole = op.attrs["axis"], op.attrs["start"], op.operands[0].type.axes
    tile = gradient.tile.astype(float32).pad(0.0, axis)
    rest = whole[axis].size - start - tile.shape[axis]
    before, after = ([zeros(_along(tile._axes, axis, Axis(size)))] if size else [] for size in (start, rest))
    joined = arrays.concatenate([*before, tile, *after], axis)
    return Gradient(tiles.spread(joined, _along(tile._axes, axis, whole[axis])), True)


def _concatenate(op: Op, position: int, gradient: Gradient) -> Gradient:
    axis, own = op.attrs["axis"], op.operands[position].type.axes
    start = sum(part.shape[axis] for part in op.operands[:position])
    tile, masked = filled(gradient, _along(gradient.tile._axes, axis, op.result.type.axes[axis]))
    return Gradient(tiles.derived("slice", [tile], _along(tile._axes, axis, own[axis]), axis=axis, start=start), masked)


def _reduce(op: Op, position: int, gradient: Gradient) -> Gradient:
    x, axis, tile = Tile(op.operands[0]), op.attrs["axis"], gradient.tile
    axes = _along(tile._axes, axis, x._axes[axis])
    if op.attrs["kind"] == "add":
        return Gradient(tiles.spread(tile, axes), gradient.masked)
    hits = (x == Tile(op.result)) | (x != x)
    share = tile / tiles.reduced("add", hits.astype(float32), axis)
    return Gradient(tiles.spread(select(hits, share, 0.0), axes), True)


def _scan(op: Op, position: int, gradient: Gradient) -> Gradient:
    tile, masked = filled(gradient, op.result.type.axes)
    if op.attrs["kind"] == "mul":
        return Gradient(along.of_cumprod(op, tile, masked), masked)
    return Gradient(arrays.cumsum(tile, op.attrs["axis"], reverse=not op.attrs["reverse"]), masked)


_RULES: dict[str, Callable[[Op, int, Gradient], Gradient]] = {
    "where": _where,
    "maximum": _extremum,
    "minimum": _extremum,
    "cast": _same,
    "broadcast": _same,
    "asm": _same,
    "pad": _pad,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
    "reduce": _reduce,
    "scan": _scan,
    "sort": lambda op, position, gradient: Gradient(along.of_sort(op, gradient.tile), True),
    "take_along_axis": lambda op, position, gradient: Gradient(along.of_take(op, gradient.tile), True),
}


def _no_rule(op: Op, what: str) -> NotDerivable:
    return NotDerivable(f"a gradient cannot be followed through {what}", op.location)


def of_operand(op: Op, position: int, gradient: Gradient, halves_ties: bool) -> Gradient:
    """For any op but a dot. Without `halves_ties`, `minimum` and `maximum` choose as `with_derivative` does."""
    if (slopes := derivatives.slopes_of(op.name)) is not None:
        slope = slopes[position](*map(Tile, op.operands), Tile(op.result))
        return scaled(gradient, slope, overflows=op.name in ("exp", "exp2", "expm1"))
    if op.name in derivatives.CHOICES and not halves_ties:
        return _where(op, position, gradient)
    if op.name not in _RULES:
        raise _no_rule(op, _NAMES.get(op.name, op.name))
    return _RULES[op.name](op, position, gradient)


def factor_dtype(dot: Op) -> DType:
    """What the products of a dot's gradient are taken in. FP8 has too few bits for a gradient."""
    dtype = dot.operands[0].dtype
    return dtype if dtype.bytes > 1 else bfloat16


def swapped(tile: Tile) -> Tile:
    """With its last two axes exchanged."""
    order = (*range(tile.ndim - 2), tile.ndim - 1, tile.ndim - 2)
    op = tile._value.op
    if op is not None and op.name == "transpose" and op.attrs["order"] == order:
        return Tile(op.operands[0])
    return tile.transpose(*order)


def _narrowed(tile: Tile, dtype: DType) -> Tile:
    op = tile._value.op
    if op is not None and op.name == "cast" and op.operands[0].dtype is dtype:
        return Tile(op.operands[0])
    return tile.astype(dtype)


def _is_loaded(value: Value) -> bool:
    op = value.op
    is_scaled = op is not None and op.name == "mul" and not op.operands[1].shape
    if op is not None and (is_scaled or op.name in ("transpose", "cast", "reshape", "pad")):
        return _is_loaded(op.operands[0])
    return op is not None and op.name == "load"


def factors(dot: Op, position: int, gradient: Gradient) -> tuple[Tile, Tile]:
    """Two matrices whose product is the gradient of a dot's first or second operand."""
    dtype, tile = factor_dtype(dot), gradient.tile
    other = Tile(dot.operands[1 - position]).astype(dtype)
    if gradient.masked and not _is_loaded(other._value):  # a row that was masked out may have been computed as NaN
        used = arrays.any(tile != 0, -1 if position else -2, keepdims=True)
        other = select(used, other, as_tile(0.0, dtype))
    tile = _narrowed(tile, dtype)
    return (swapped(other), tile) if position else (tile, swapped(other))
