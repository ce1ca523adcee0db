"""The list of row tiles that a grouped GEMM works through.

Row t of a list is a tile's group, first row, and the row after its last. No tile crosses a group's end. The host sizes
the list for the worst case, and the spare entries are empty and come last, so that persistent blocks, which take
programs in turn, get equal shares of the real ones.
"""

from __future__ import annotations

import math

import pantile as pt
from pantile.ops._indices import check_offset
from pantile.ops.grouped_gemm import schedules
from pantile.runtime import host
from pantile.runtime.host import Array

_OFFSETS = "grouped_matmul: offsets"

_WGMMA_HEIGHTS = (8, 16, 32, 64, 96, 128, 160, 192)  # the compiler swaps the operands of short tiles


def _tile_height(rows: int, groups: int, dtype: pt.DType) -> int:
    """While groups are short the time goes on reading their matrices, so one tile should hold nearly any group.

    The host never sees the groups, so it goes by their mean size.
    """
    target, mean = host.target(), rows / max(groups, 1)
    likely = min(mean + 2.5 * mean**0.5 + 2, rows)
    if target is None or dtype is pt.float32:
        return 64
    heights = _WGMMA_HEIGHTS if target.has_async_mma else (16, 32, 64)
    return next((height for height in heights if likely <= height), 128)


@pt.kernel("e, m n?! -> e+1: int32, t 3: int32", schedule=schedules.list_tiles)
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
        top = start + pt.minimum(t.index - listed, count) * height
        tiles[t, 0], tiles[t, 1], tiles[t, 2] = group, top, pt.where(valid, pt.minimum(top + height, stop), top)
    if result is not None and not valid:
        for row in range(start, stop):
            for n in pt.steps("n", size=128):
                result[row, n] = math.nan


def take(tiles: pt.Tensor, height: int) -> tuple[pt.Tile, pt.Span]:
    """Makes the list an axis of the grid, and gives this program's group and rows."""
    t = pt.index("t")
    return tiles[t, 0], pt.span("m", tiles[t, 1], size=height).narrow(stop=tiles[t, 2])


class Groups:
    """For host code: so many rows, divided at `offsets`. A kernel that calls `take` gets `tiles` and `height`."""

    def __init__(self, offsets: Array, rows: int, dtype: pt.DType, *, rest: bool, result: Array | None = None) -> None:
        self.height = height = _tile_height(rows, offsets.size, dtype)
        filled = min(offsets.size + rest, rows)
        self.bounds = host.empty((offsets.size + 1,), pt.int32)
        self.tiles = host.empty((filled + (rows - filled) // height, 3), pt.int32)
        list_tiles(offsets, result, rows, height, out=(self.bounds, self.tiles), rest=rest)
