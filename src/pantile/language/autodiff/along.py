"""Gradients through sorts, gathers within a tile and running products. Each adds in a fixed order."""

from __future__ import annotations

from typing import Any

from pantile.ir.core import Op, Value
from pantile.ir.dtypes import float32
from pantile.language import combining, ordering, tiles
from pantile.language.gathering import scattered, take_along_axis
from pantile.language.tiles import Tile, select


def of_sort(op: Op, gradient: Tile) -> Tile:
    axis = op.attrs["axis"]
    return scattered(gradient.astype(float32), Tile(op.results[1]), axis, op.operands[0].type.axes[axis])


def of_take(op: Op, gradient: Tile) -> Tile:
    (x, index), axis = op.operands, op.attrs["axis"]
    axes = tiles.meet(gradient._axes, index.type.axes)
    terms, places = (tiles.spread(each, axes) for each in (gradient.astype(float32), Tile(index)))
    if not (op.attrs.get("distinct") or _is_from_sort(index, axis)):
        terms, places = _summed_by_place(terms, places, axis)
    return scattered(terms, places, axis, x.type.axes[axis])


def _is_from_sort(index: Value, axis: int) -> bool:
    op = index.op
    if op is not None and op.name == "slice":
        return _is_from_sort(op.operands[0], axis)
    return op is not None and op.name == "sort" and op.attrs["axis"] == axis and index is op.results[1]


def _summed_by_place(terms: Tile, places: Tile, axis: int) -> tuple[Tile, Tile]:
    """Leaves one term for each place, and the place -1 for the others: atomics would add repeats in any order."""

    def add_alike(earlier: Any, later: Any) -> tuple[Tile, Tile]:
        return later[0], select(earlier[0] == later[0], earlier[1] + later[1], later[1])

    terms, places = take_along_axis(terms, ordering.argsort(places, axis), axis), ordering.sort(places, axis)
    _, sums = combining.scan(add_alike, (places, terms), axis)
    repeats = _neighbours(places, axis, 1, -1) == places
    return sums, select(repeats, -1, places)


def _neighbours(x: Tile, axis: int, step: int, missing: float) -> Tile:
    """The live element that lies so far along from each, or `missing`."""
    own, index = x._axes[axis], tiles.positions(x, axis) + step
    exists = (index >= 0) & (index < (own.size if own.extent is None else Tile(own.extent)))
    return select(exists, take_along_axis(x, index, axis), missing)


def of_cumprod(op: Op, gradient: Tile, masked: bool) -> Tile:
    """With no division, so that it holds at zeros: the product before an element, times a recurrence from the end."""

    def times(term: Tile, factor: Tile) -> Tile:
        return select(term == 0, 0.0, term * factor) if masked else term * factor

    def affine(earlier: Any, later: Any) -> tuple[Tile, Tile]:
        return earlier[0] * later[0], times(earlier[1], later[0]) + later[1]

    axis, step = op.attrs["axis"], -1 if op.attrs["reverse"] else 1
    following = _neighbours(Tile(op.operands[0]), axis, step, 0.0)
    _, after = combining.scan(affine, (following, gradient.astype(float32)), axis, reverse=step > 0)
    return times(after, _neighbours(Tile(op.result), axis, -step, 1.0))
