"""Split-KV attention over a paged cache, and the combining of its partials. `plan` has the terms."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._indices import nan_unless
from pantile.ops._online_softmax import OnlineSoftmax
from pantile.ops.attention.walk import Options, key_head
from pantile.ops.paged_attention import indices, schedules
from pantile.ops.paged_attention.layout import Layout
from pantile.ops.paged_attention.plan import Item, Splits

_HEADROOM = 8.0  # in powers of two: how far a weight may rise above 1 before the sums so far are rescaled


@pt.bundle("a t h j e!, a t h j: float32?!")
class Results(NamedTuple):
    y: Any
    lse: Any


@pt.bundle("w 2 h m e: float32, w 2 h m: float32, w 2 h m: float32")
class Partials(NamedTuple):
    """Two online softmaxes for each worker, in natural units."""

    accs: Any
    row_maxes: Any
    row_sums: Any

    def store(self, slot: tuple[Any, ...], softmax: OnlineSoftmax, unit: Any) -> None:
        acc, row_max, row_sum = softmax.acc * softmax.gain, softmax.row_max[:, 0] * unit, softmax.row_sum[:, 0]
        self.accs[*slot, :], self.row_maxes[slot], self.row_sums[slot] = acc, row_max, row_sum


class _Stored(NamedTuple):
    """Columns `e` of the partials in one slot, or in a span of slots."""

    partials: Partials
    slot: tuple[Any, ...]
    e: pt.Span

    @property
    def row_max(self) -> Any:
        return self.partials.row_maxes[self.slot][..., None]

    @property
    def row_sum(self) -> Any:
        return self.partials.row_sums[self.slot][..., None]

    @property
    def acc(self) -> Any:
        return self.partials.accs[*self.slot, self.e]


def _places(item: Item, rows: pt.Span, h: Any, layout: Layout, varlen: bool) -> tuple[Any, ...]:
    """The index of an item's rows in q and in the results. Rows that it lacks lie outside them."""
    number = rows.pad().index
    token, head = divmod(item.row + number, layout.group)
    return 0 if varlen else item.sequence, pt.where(number < item.rows, token, -1), h, head


class _KeyTile(NamedTuple):
    """The tile of an item's keys from position `start`, in KV head g."""

    table: pt.Tensor
    item: Item
    start: Any
    g: Any
    layout: Layout
    dtype: pt.DType

    def load(self, cache: pt.Tensor) -> pt.Tile:
        """What no row can see is not read, and is zero.

        A TMA box that the sequence ends in is read from before its start, so that it ends there too.
        """
        table, item, start, g, layout, dtype = self
        oldest = 0 if layout.left is None else item.row // layout.group + item.diagonal - layout.left
        hint = "once" if layout.once else None

        def page(position: Any) -> Any:
            number = pt.clamp(table[item.sequence, position // layout.page], -1, pt.size("p")).astype(pt.int32)
            return pt.where((position < item.length) & (position + layout.piece > oldest), number, -1)

        if layout.piece == 1:
            positions = start + pt.arange(layout.keys)
            return pt.load(cache, (page(positions), positions % layout.page, g, slice(None)), cache=hint).astype(dtype)
        boxes = []
        for offset in pt.unroll(range(0, layout.keys, layout.piece)):
            position = start + offset
            first = position % layout.page - pt.clamp(position + layout.piece - item.length, 0, layout.piece)
            slots = pt.span("s", size=layout.piece).pad() + first
            boxes.append(pt.load(cache, (page(position), slots, g, slice(None)), cache=hint))
        return pt.concatenate(boxes).astype(dtype)

    def positions(self) -> tuple[pt.Tile, pt.Tile, pt.Tile]:
        """Those of the keys, as a row; which of the keys are new ones of the sequence; and those of the queries."""
        item, layout = self.item, self.layout
        column = self.start + pt.arange(layout.keys)[None, :]
        tail = item.length // layout.piece * layout.piece
        position = pt.where(column < tail, column, column - -item.length % layout.piece)
        visible = (position < item.length) & ((column < tail) | (position >= tail))
        return position, visible, (item.row + pt.arange(layout.rows)[:, None]) // layout.group + item.diagonal

    def distance(self) -> pt.Tile:
        position, _, own = self.positions()
        return pt.abs(own - position).astype(pt.float32)

    def visible(self) -> pt.Tile:
        layout, (position, visible, own) = self.layout, self.positions()
        if layout.right is not None:
            visible = visible & (position <= own + layout.right)
        if layout.left is not None:
            visible = visible & (position >= own - layout.left)
        return visible

    def is_cut(self) -> Any:
        item, start, layout = self.item, self.start, self.layout
        cut = start + layout.keys > item.length
        if layout.right is not None:
            cut = cut | (start + (layout.keys - 1 - layout.right) > item.row // layout.group + item.diagonal)
        if layout.left is not None:
            cut = cut | (start + layout.left < (item.row + item.rows - 1) // layout.group + item.diagonal)
        return cut


@pt.kernel(
    "a t h j d, p s g d, p s g e?, a t h j r?, p s g r?, b c, Splits, h j?, g?, g?, b h j?, Results -> Partials; c*s",
    schedule=schedules.attention,
)
def paged_attention(
    q: pt.Tensor,
    k: pt.Tensor,
    v: pt.Tensor | None,
    q_rest: pt.Tensor | None,
    k_rest: pt.Tensor | None,
    table: pt.Tensor,
    splits: Splits,
    sinks: pt.Tensor | None,
    k_scale: pt.Tensor | None,
    v_scale: pt.Tensor | None,
    slopes: pt.Tensor | None,
    results: Results,
    partials: Partials,
    scale: Any,
    softcap: float,
    before: int,
    after: int,
    *,
    layout: Layout,
    options: Options,
    varlen: bool,
) -> None:
    """Without `v`, the keys are the values too, and `q_rest` and `k_rest` hold the columns that only scores use.

    A length or a page out of range makes the row sums NaN, so the loop over the keys checks nothing.
    """
    layout, room = layout.within(options.window(before, after)), pt.size("c*s")
    w, h = pt.index("w h")
    g = key_head(h)
    stretch, rows = splits.stretch(w, layout, room), pt.span("m", size=layout.rows)
    if k_scale is not None:
        scale = scale * k_scale[g]
    unit, headroom = options.unit(scale, softcap), 0.0 if options.natural else _HEADROOM
    for number in range(stretch.first, stretch.stop):
        item = splits.item(number, layout, room)
        if item.rows > 0:
            skipped = pt.where(number == stretch.first, stretch.skipped, 0)
            left = pt.where(number == stretch.stop - 1, stretch.left, 0)
            places = _places(item, rows, h, layout, varlen)
            reach = (item.tile + skipped) * layout.keys, (item.tile + item.tiles - left) * layout.keys
            queries, others = q[*places, :], None if q_rest is None else q_rest[*places, :]
            slope = None if slopes is None else slopes[item.sequence, h, places[3]][:, None]
            softmax = OnlineSoftmax.start(layout.rows, pt.span("e").size, layout.keys if layout.sums_late else 1)
            for step in pt.steps("c*s", size=layout.keys, within=reach):
                tile = _KeyTile(table, item, step.start, g, layout, q.dtype)
                keys = tile.load(k)
                s = pt.dot(queries, keys.T)
                if others is not None and k_rest is not None:
                    s = pt.dot(others, tile.load(k_rest).T, s)
                s, _ = options.scaled(s, scale, softcap, q.dtype)
                if slope is not None:
                    s = s - slope * tile.distance()
                if tile.is_cut():
                    s = pt.where(tile.visible(), s, -math.inf)
                softmax, p = softmax.update(s, unit, q.dtype, headroom=headroom)
                values = keys if v is None else tile.load(v)
                softmax = softmax.accumulate(p.astype(q.dtype), values.pad(0))

            operator = "mla_decode" if v is None else "paged_attention"
            valid = indices.is_in_range(table, splits.lengths, item, reach, layout, operator)
            row_sum = nan_unless(valid, softmax.summed().row_sum)
            softmax = softmax._replace(row_sum=row_sum, gain=1.0 if v_scale is None else v_scale[g])
            if sinks is not None:  # an item's first split counts it
                sink = pt.where(skipped == 0, sinks[h, places[3]].astype(pt.float32), -math.inf)
                softmax = softmax.with_sink(sink[:, None], unit)
            if (skipped > 0) | (left > 0):
                row = rows.pad().index  # with a span, ptxas holds the addresses through the loop, and MLA spills
                slot = w, pt.where(skipped > 0, 0, 1), h, pt.where(row < item.rows, row, -1)
                partials.store(slot, softmax, unit)
            else:
                results.y[*places, :] = softmax.finish()
                if results.lse is not None:
                    results.lse[places] = softmax.lse(unit)


@pt.kernel("Splits, Partials, Results ->", schedule=schedules.combine)
def combine_partials(
    splits: Splits,
    partials: Partials,
    results: Results,
    room: int,
    before: int,
    after: int,
    *,
    layout: Layout,
    options: Options,
    varlen: bool,
) -> None:
    """A split item's first partial is in slot 1 of the worker that began it, and the others in slot 0 of the next."""
    layout = layout.within(options.window(before, after))
    w, h = (0, pt.index("h")) if splits.items is None else pt.index("w h")
    rows, e = pt.tile("m e")
    stretch = splits.stretch(w, layout, room)
    if rows.start < stretch.rows:
        item, live = splits.item(stretch.stop - 1, layout, room), rows.narrow(stop=stretch.rows)
        first = _Stored(partials, (w, 1, h, live), e)
        softmax = OnlineSoftmax(first.row_max, first.row_sum, first.acc)
        for helpers in pt.steps(pt.span("w").narrow(w + 1, w + 1 + stretch.helpers)):
            softmax = softmax.merge(_Stored(partials, (helpers, 0, h, live), e), 0)
        places = _places(item, rows, h, layout, varlen)
        results.y[*places, e] = softmax.finish()
        if results.lse is not None and e.start == 0:
            results.lse[places] = softmax.lse()
