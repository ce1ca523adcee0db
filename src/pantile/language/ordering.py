"""Sorting a tile's elements."""

from __future__ import annotations

from typing import Any

from pantile.ir import integers
from pantile.ir.core import Type, Value
from pantile.ir.dtypes import bfloat16, float4_e2m1fn, float8_e8m0fnu, int32
from pantile.language.context import current, tile_level
from pantile.language.origins import Blame, origin_of, plain
from pantile.language.tiles import Tile, as_tile, axis_of, static


def sort(x: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """The live elements along an axis in stable order. NaN is the greatest, and the two zeros are equal.

    So NaNs come last, or first if `descending`, as in PyTorch. They lose their sign and payload.
    """
    return _sorted("sort", x, axis, descending)[0]


def argsort(x: Tile, axis: int = -1, *, descending: bool = False) -> Tile:
    """The position in the tile, as int32, of each element of `sort`. Asking for both sorts once."""
    return _sorted("argsort", x, axis, descending)[1]


def _sorted(what: str, x: Any, axis: int, descending: bool) -> list[Tile]:
    tile_level(what)
    context, tile = current(), as_tile(x)
    if tile.dtype in (float4_e2m1fn, float8_e8m0fnu):  # neither has its sign where a sort's keys expect it
        values, indices = _sorted(what, tile.astype(bfloat16), axis, descending)
        return [values.astype(tile.dtype), indices]
    axis, descending = axis_of(tile, axis), bool(static(descending, "descending"))
    context.note(origin_of(tile._axes[axis]), Blame.REDUCED, "this sort sees one tile of {}")

    def make() -> Value:
        types = [Type(dtype, plain(tile._axes)) for dtype in (tile.dtype, int32)]
        _, indices = context.builder.op("sort", [tile._value], types, axis=axis, descending=descending).results
        return integers.assume(indices, 0, tile.shape[axis] - 1)

    op = context.builder.once(("sort", tile._value, axis, descending), make).op
    assert op is not None
    return [Tile(result, axes=tile._axes) for result in op.results]
