"""The list of row tiles that a grouped GEMM works through.

A group's tiles come in bands, whose programs run side by side, so that L2 serves the group's matrix to them all. Row t
of a list is a tile's group, its band's first row and the row after that band's last, and its place in the band. The
host sizes the list for the worst case, and the spare entries are empty and come last, so that persistent blocks, which
take programs in turn, get equal shares of the real ones.
"""

from __future__ import annotations

import math

import pantile as pt
from pantile.ir import symbolic
from pantile.ops._indices import check_offset
from pantile.ops.grouped_gemm import schedules
from pantile.runtime import host
from pantile.runtime.host import Array

_OFFSETS = "grouped_matmul: offsets"

_WGMMA_HEIGHTS = (8, 16, 32, 64, 96, 128, 160, 192)  # the compiler swaps the operands of short tiles
_LONG_HEIGHTS = (128, 144, 160, 176)
_TILE_COST = 32  # of reading a tile's columns of the matrix, in rows
_BAND = 12  # tiles


def _tile_height(rows: int, groups: int, dtype: pt.DType) -> int:
    """While groups are short the time goes on reading their matrices, so one tile should hold nearly any group.

    The host never sees the groups, so it goes by their mean size.
    """
    target, mean = host.target(), rows / max(groups, 1)
    likely = min(mean + 2.5 * mean**0.5 + 2, rows)
    if target is None or dtype is pt.float32:
        return 64
    heights = _WGMMA_HEIGHTS if target.has_async_mma else (16, 32, 64)
    if likely <= heights[-1] or not target.has_async_mma or dtype.bytes == 1:
        return next((height for height in heights if likely <= height), 128)
    return int(symbolic.apply(_long_height, mean))


def _long_height(mean: float) -> int:
    """The cheapest for groups whose sizes vary as they do when rows choose their groups at random."""
    sizes = [mean + mean**0.5 * deviations for deviations in (-1.5, -0.7, -0.2, 0.2, 0.7, 1.5)]
    return min(_LONG_HEIGHTS, key=lambda height: sum(math.ceil(x / height) for x in sizes) * (height + _TILE_COST))


@pt.kernel("e, m n?! -> e+1: int32, t 4: int32", schedule=schedules.list_tiles)
def list_tiles(
    offsets: pt.Tensor,
    result: pt.Tensor | None,
    bounds: pt.Tensor,
    tiles: pt.Tensor,
    rows: int,
    height: int,
    *,
    rest: bool,
) -> None:
    """`bounds` gets 0 and then each group's end. With `rest`, the rows after the last are listed as one more group.

    Only `grouped_matmul` has that, and offsets that may be wrong. From the first wrong one on, the tiles are empty
    and the rows of `result` are NaN.
    """
    group = pt.index("e+1")

    def size_of(e: pt.Tile) -> pt.Tile:
        return pt.maximum(pt.clamp(offsets[e], 0, rows) - pt.clamp(offsets[e - 1], 0, rows), 0).astype(pt.int32)

    start = listed = pt.zeros((), pt.int32)
    valid = check_offset(offsets, group, rows, _OFFSETS) if rest else True
    for e in pt.steps(pt.span("e").narrow(stop=group)):
        if rest:
            valid = valid & pt.all(check_offset(offsets, e.index, rows, _OFFSETS))
        sizes = size_of(e.index)
        ends = start + pt.cumsum(sizes.astype(pt.int64))
        sizes = pt.clamp(rows - ends + sizes, 0, sizes).astype(pt.int32)
        start += pt.sum(sizes).astype(pt.int32)
        listed += pt.sum(pt.cdiv(sizes, height)).astype(pt.int32)
    bounds[group] = start
    last = group == pt.size("e")
    stop = start + pt.minimum(pt.where(last, rows * rest, size_of(group)), rows - start)
    count = pt.cdiv(stop - start, height)
    for t in pt.steps(pt.span("t").narrow(listed, pt.where(last, pt.size("t"), listed + count))):
        number = pt.minimum(t.index - listed, count)
        top = start + number // _BAND * _BAND * height
        tall = pt.where(valid & (number < count), pt.minimum(_BAND * height, stop - top), 0)
        tiles[t, 0], tiles[t, 1], tiles[t, 2], tiles[t, 3] = group, top, top + tall, number % _BAND
    if result is not None and not valid:
        for row in range(start, stop):
            for n in pt.steps("n", size=128):
                result[row, n] = math.nan


def take(tiles: pt.Tensor, height: int) -> tuple[pt.Tile, pt.Span, pt.Span]:
    """Makes the list and the columns n the axes of the grid, and gives this program's group, rows and columns.

    A band's programs go down its tiles first. These share its rows evenly, since TMA is slow over rows that it clips.
    """
    t, n = pt.index("t"), pt.tile("n")
    top, stop = tiles[t, 1], tiles[t, 2]
    count = pt.maximum(pt.cdiv(stop - top, height), 1)
    number, each = tiles[t, 3] * pt.cdiv(pt.size("n"), n.size) + n.start // n.size, pt.cdiv(stop - top, count)
    start = top + number % count * each
    rows = pt.span("m", start, size=height).narrow(stop=start + pt.minimum(each, stop - start))
    return tiles[t, 0], rows, pt.span("n", pt.maximum(number // count, 0) * n.size, size=n.size)


def matrix(b: pt.Tensor, group: pt.Tile, k: pt.Span, n: pt.Span, height: int) -> pt.Tile:
    """A tile of a group's matrix. Short groups have one tile each, so L2 need not keep it."""
    return pt.load(b, (group, k, n), cache="once" if height < _LONG_HEIGHTS[0] else None)


class Groups:
    """For host code: so many rows, divided at `offsets`. A kernel that calls `take` gets `tiles` and `height`."""

    def __init__(self, offsets: Array, rows: int, dtype: pt.DType, *, rest: bool, result: Array | None = None) -> None:
        self.height = height = _tile_height(rows, offsets.size, dtype)
        filled = min(offsets.size + rest, rows)
        self.bounds = host.empty((offsets.size + 1,), pt.int32)
        self.tiles = host.empty((filled + (rows - filled) // height, 4), pt.int32)
        list_tiles(offsets, result, rows, height, out=(self.bounds, self.tiles), rest=rest)
