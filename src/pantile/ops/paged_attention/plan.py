"""Plans paged attention's split-KV on the device, in the manner of stream-K, so that uneven lengths fill the chip.

A row is one query head of one token. An item is a tile of one sequence's rows, with the tiles of keys that they see.
The items' key tiles are laid end to end, and each worker takes an equal stretch. So only a worker's first and last
items can be split, and the number of partials does not depend on the batch. Where it is about as quick, each item
is padded to a whole number of stretches, so that no worker has two.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._indices import check_offsets
from pantile.ops.attention.walk import Options
from pantile.ops.paged_attention import schedules
from pantile.ops.paged_attention.layout import Layout

SPOILT = -2
"""Stands for a sequence whose offsets leave q. Its rows are NaN."""


class Item(NamedTuple):
    """A row of the table of items. Positions count keys from the start of the sequence."""

    sequence: Any
    row: Any  # the first, among all rows of its entry of q's batch
    rows: Any
    diagonal: Any  # the position of a token, less its place in q
    length: Any
    tile: Any  # the first tile of keys
    tiles: Any
    fits: Any  # 1 if the length that was given is in range


class Stretch(NamedTuple):
    """A row of the table of workers."""

    first: Any  # item
    stop: Any
    skipped: Any  # tiles of the first item that earlier workers take
    left: Any  # tiles of the last item that later workers take
    helpers: Any  # how many workers do that
    rows: Any  # of the last item, if it starts here and is split, or else 0


def _sequences(i: pt.Tile, starts: pt.Tensor | None, layout: Layout, tokens: Any) -> tuple[Any, Any, Any, Any]:
    """For each item: its sequence, where that starts and stops in q, and which tile of its rows the item is."""
    if starts is None:
        sequence, number = divmod(i, pt.cdiv(tokens * layout.group, layout.rows))
        return sequence, 0, pt.where(sequence < pt.size("b"), tokens, 0), number

    # The tokens before the first sequence and after the last make two more, with no keys, so that they get zeros.
    def start(run: pt.Tile) -> pt.Tile:
        return pt.where(run > pt.size("b") + 1, tokens, pt.clamp(starts[run - 1], 0, tokens).astype(pt.int32))

    def first_item(run: pt.Tile) -> pt.Tile:
        return start(run) * layout.group // layout.rows + run

    run, reach = pt.full_like(i, 0), pt.size("b") + 2
    while reach > 1:
        half = reach // 2
        run, reach = pt.where(first_item(run + half) <= i, run + half, run), reach - half
    inside = (pt.minimum(starts[run - 1], starts[run]) >= 0) & (pt.maximum(starts[run - 1], starts[run]) <= tokens)
    return pt.where(inside, run - 1, SPOILT), start(run), start(run + 1), i - first_item(run)


def _items(i: pt.Tile, lengths: pt.Tensor, starts: pt.Tensor | None, layout: Layout, tokens: Any, room: Any) -> Item:
    sequence, start, stop, number = _sequences(i, starts, layout, tokens)
    row = start * layout.group + number * layout.rows
    rows = pt.where(number < 0, 0, pt.clamp(stop * layout.group - row, 0, layout.rows))
    given = lengths[sequence]
    length, fits = pt.clamp(given, 0, room).astype(pt.int32), ((given >= -1) & (given <= room)).astype(pt.int32)
    diagonal = length - stop
    low: Any = 0 if layout.left is None else pt.maximum(row // layout.group + diagonal - layout.left, 0)
    high = length
    if layout.right is not None:
        high = pt.minimum((row + rows - 1) // layout.group + diagonal + (layout.right + 1), length)
    tile = low // layout.keys + pt.full_like(i, 0)
    tiles = pt.where((rows > 0) & (high > low), pt.cdiv(high, layout.keys) - tile, 0)
    return Item(sequence, row, rows, diagonal, length, tile, tiles, fits)


@pt.bundle("i 8?, w 8?, b")
class Splits(NamedTuple):
    """What `plan_splits` wrote. A call with one item has no tables, and works their rows out."""

    items: Any
    stretches: Any
    lengths: Any

    def item(self, number: Any, layout: Layout, room: Any) -> Item:
        if self.items is None:
            return _items(pt.zeros((), pt.int32), self.lengths, None, layout, pt.size("t"), room)
        return Item(*[self.items[number, column] for column in pt.unroll(range(len(Item._fields)))])

    def stretch(self, w: Any, layout: Layout, room: Any) -> Stretch:
        if self.stretches is not None:
            return Stretch(*[self.stretches[w, column] for column in pt.unroll(range(len(Stretch._fields)))])
        item = self.item(0, layout, room)
        quota = pt.maximum(pt.cdiv(item.tiles, pt.size("w")), 1)
        left, takes = pt.maximum(item.tiles - (w + 1) * quota, 0), (w == 0) | (w * quota < item.tiles)
        rows = pt.where((w == 0) & (left > 0), item.rows, 0)
        return Stretch(0, takes.astype(pt.int32), w * quota, left, pt.cdiv(left, quota), rows)


def _cost(item: Item, layout: Layout, dtype: pt.DType) -> pt.Tile:
    return pt.where(item.rows > 0, item.tiles + layout.overhead, 0).astype(dtype)


@pt.kernel("b, b+1? -> i 8: int32, w 8: int32", schedule=schedules.plan)
def plan_splits(
    lengths: pt.Tensor,
    starts: pt.Tensor | None,
    items: pt.Tensor,
    stretches: pt.Tensor,
    tokens: int,
    room: int,
    before: int,
    after: int,
    *,
    layout: Layout,
    options: Options,
    dtype: pt.DType,
) -> None:
    """Each worker's program goes over all the items twice, which takes less time than meeting the others would.

    `dtype` must hold twice the cost of all items.
    """
    layout = layout.within(options.window(before, after))
    w, workers = pt.index("w"), pt.size("w")
    work, longest, count = (pt.zeros((), dtype) for _ in pt.unroll(range(3)))
    for i in pt.steps("i"):
        item = _items(i.index, lengths, starts, layout, tokens, room)
        cost = _cost(item, layout, dtype)
        work, longest, count = work + pt.sum(cost), pt.maximum(longest, pt.max(item.tiles)), count + pt.sum(cost > 0)
        if i.start // i.size % workers == w:
            for column, value in enumerate(item):
                items[i, column] = value

    quota = pt.cdiv(work, workers)
    padded = pt.maximum(pt.cdiv(longest, workers // count), 1)
    if workers > count:  # padding wastes less than a stretch for each item
        padded = pt.clamp(pt.cdiv(work - count * layout.overhead, workers - count), 1, padded)
    apart = (count <= workers) & (padded <= quota + layout.slack) & (not layout.batch_invariant)
    quota = pt.maximum(pt.where(apart, padded, quota), 1)
    low, high = w * quota, (w + 1) * quota
    at = pt.zeros((), dtype)
    first, stop, skipped, left, rows = (pt.zeros((), pt.int32) for _ in pt.unroll(range(5)))
    for i in pt.steps("i"):
        item = _items(i.index, lengths, starts, layout, tokens, room)
        cost = _cost(item, layout, dtype)
        tiles = pt.maximum(item.tiles, 1)
        cost = pt.where(apart & (cost > 0), pt.cdiv(tiles, quota) * quota, cost)
        begin = at + pt.cumsum(cost) - cost
        end = begin + (1 if layout.batch_invariant else tiles)
        mine = (cost > 0) & (begin < high) & (end > low)
        first += pt.sum((end <= low) | ((cost == 0) & (begin <= low)))
        stop = pt.maximum(stop, pt.max(pt.where(mine, i.index + 1, 0)))
        skipped += pt.max(pt.where(mine, pt.maximum(low - begin, 0), 0)).astype(pt.int32)
        left += pt.max(pt.where(mine, pt.maximum(end - high, 0), 0)).astype(pt.int32)
        rows += pt.max(pt.where(mine & (begin >= low) & (end > high), item.rows, 0))
        at += pt.sum(cost)
    for column, value in enumerate(Stretch(first, stop, skipped, left, pt.cdiv(left, quota), rows)):
        stretches[w, column] = value
    if starts is not None:
        check_offsets(starts, tokens, "paged_attention: cu_seqlens_q", w, workers)
