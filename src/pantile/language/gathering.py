"""Gathers within a tile, by a tile of indices or by a slice with a step, and the histogram that scatters."""

from __future__ import annotations

from collections.abc import Sequence

from pantile.ir.core import UNIT, Axis
from pantile.ir.dtypes import bool_, int32
from pantile.language import origins, tiles
from pantile.language.context import current, error, tile_level
from pantile.language.origins import Blame, origin_of
from pantile.language.tiles import Tile, as_tile, axis_of, clamped, derived, reshaped, static


def _but(axes: Sequence[Axis], axis: int, *others: Axis) -> tuple[Axis, ...]:
    return (*axes[:axis], *others, *axes[axis + 1 :])


def _as_positions(index: Tile, size: int, what: str) -> Tile:
    """Integers as int32. One that is outside `0..size - 1` stays outside."""
    if not index.dtype.is_integer:
        raise error(f"{what} must be integers, got {index!r}")
    return (clamped(index, -(index.dtype.kind == "int"), size) if index.dtype.bits > 32 else index).astype(int32)


def take_along_axis(x: Tile, index: Tile, axis: int) -> Tile:
    """x's element at each index along an axis, as in NumPy: the two have one rank, and their other axes broadcast.

    An index outside the live elements gives 0, as a load does. A negative one never wraps.
    """
    tile_level("take_along_axis")
    source, places = as_tile(x), as_tile(index)
    axis = axis_of(source, axis)
    if places.ndim != source.ndim:
        raise error(f"take_along_axis needs an index with as many axes as {source!r}, got {places!r}; add with None")
    others = [_but(each._axes, axis, UNIT) for each in (source, places)]
    tiles.check_names(*others)
    if any(UNIT not in (a, b) and a.size != b.size for a, b in zip(*others, strict=True)):
        raise error(f"{list(source.shape)} and the index's {list(places.shape)} do not broadcast off axis {axis}")
    current().note(origin_of(source._axes[axis]), Blame.PICKED, "these indices count within one tile of {}")
    places = _as_positions(places, source.shape[axis], "the index of take_along_axis")
    return _taken(source, places, _but(tiles.meet(*others), axis, places._axes[axis]), axis)


def _taken(x: Tile, index: Tile, axes: Sequence[Axis], axis: int, *, distinct: bool = False) -> Tile:
    return derived("take_along_axis", [x, tiles.spread(index, axes)], axes, axis=axis, distinct=distinct)


def histogram(x: Tile, bins: int, axis: int | None = None) -> Tile:
    """How many of the live integers equal each of 0 to `bins - 1`, as int32. Others are not counted.

    It counts the whole tile, or each line along `axis`, whose place the bins then take.
    """
    tile_level("histogram")
    tile = as_tile(x)
    if static(bins, "the number of bins") < 1:
        raise error(f"histogram needs at least one bin, got {bins}")
    for each in tile._axes if axis is None else [tile._axes[axis_of(tile, axis)]]:
        current().note(origin_of(each), Blame.REDUCED, "this histogram counts one tile of {}")
    index = _as_positions(tile.astype(int32) if tile.dtype is bool_ else tile, int(bins), "what histogram counts")
    if axis is None:
        index, axis = index.pad(-1).reshape(-1), 0
    return scattered(as_tile(1), index, axis_of(index, axis), origins.sized(bins))


def scattered(values: Tile, index: Tile, axis: int, onto: Axis) -> Tile:
    """The transpose of `take_along_axis`: sums the values that have each index, along a new axis `onto`."""
    axes = tiles.meet(index._axes, values._axes)
    operands = [tiles.spread(each, axes) for each in (values, index)]
    return derived("scatter_add", operands, _but(axes, axis, onto), axis=axis)


def stepped(x: Tile, axis: int, key: slice) -> Tile:
    """Any constant slice along an axis, as NumPy would take it of the live elements."""
    own, start, stop, step = x._axes[axis], key.start, key.stop, 1 if key.step is None else key.step
    if not step:
        raise error("a slice's step cannot be 0")
    # The slice is longest when the axis is full, or ends just where a bound falls.
    turns = [abs(bound) + more for bound in (start, stop) if bound and own.extent is not None for more in (0, 1)]
    size = max(len(range(min(length, own.size))[key]) for length in (own.size, *turns))
    if not size:
        raise error(f"a tile's slice needs at least one of the {own.size} elements")
    step = max(min(step, own.size), -own.size)
    length = as_tile(own.size) if own.extent is None else Tile(own.extent)
    low, high = (as_tile(0), length) if step > 0 else (as_tile(-1), length - 1)

    def position(bound: int | None, default: Tile) -> Tile:
        if bound is None:
            return default
        return clamped(length + max(bound, -own.size - 1) if bound < 0 else min(bound, own.size), low, high)

    first, last = position(start, low if step > 0 else high), position(stop, high if step > 0 else low)
    count = ((last - first if step > 0 else first - last) + (abs(step) - 1)) // abs(step)
    kept = own if key == slice(None, None, -1) else tiles.make_axis(size, clamped(count, 0, size))
    axes = _but(x._axes, axis, kept)
    if step > 1 and own.size % step == 0 and (own.extent is None or (start or 0) >= 0):
        return tiles.spread(_column(x, axis, key.indices(own.size)[0], step, size), axes)
    index = reshaped(tiles.iota(kept), _but([UNIT] * x.ndim, axis, kept))
    return _taken(x, first + index * step, axes, axis, distinct=True)


def _column(x: Tile, axis: int, first: int, step: int, size: int) -> Tile:
    """The same as a column of a matrix with rows of `step`, which moves nothing if each row lies in one thread."""
    axes, rows = x._axes, Axis(x.shape[axis] // step)
    matrix = reshaped(x.pad(False, axis), _but(axes, axis, rows, Axis(step)))
    column = derived("slice", [matrix], _but(axes, axis, rows, UNIT), axis=axis + 1, start=first % step)
    whole = reshaped(column, _but(axes, axis, rows))
    if size == rows.size:
        return whole
    return derived("slice", [whole], _but(axes, axis, Axis(size)), axis=axis, start=first // step)
