"""Attention over a paged cache, and the joining of the items that were cut. `plan` has the terms."""

from __future__ import annotations

import math
from typing import Any

import pantile as pt
from pantile.ops._indices import nan_unless
from pantile.ops.attention import online
from pantile.ops.attention.walk import Options
from pantile.ops.paged_attention import indices, schedules
from pantile.ops.paged_attention.layout import Layout
from pantile.ops.paged_attention.plan import Item, Shares

_RESULTS = "a t h j e!, a t h j: float32?!"
_SHARES = "i 8?, w 8?, b"
_PARTS = "w 2 h m e: float32, w 2 h m: float32, w 2 h m: float32"
_HEADROOM = 8.0  # in powers of two: how far a weight may rise above 1 before the sums so far are scaled down


def _places(item: Item, rows: pt.Span, h: Any, layout: Layout, packed: bool) -> tuple[Any, ...]:
    """The index of an item's rows in q and in the results. Rows that it lacks lie outside them."""
    number = rows.pad().index
    token, head = divmod(item.row + number, layout.group)
    return 0 if packed else item.sequence, pt.where(number < item.rows, token, -1), h, head


def _cached(cache: pt.Tensor, table: pt.Tensor, item: Item, start: Any, g: Any, layout: Layout, dtype: Any) -> pt.Tile:
    """A tile of keys from position `start`. What no row can see is not read, and is zero.

    A box that the sequence ends in is read from before its start, so that it ends there too.
    """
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


def _visible(item: Item, start: Any, layout: Layout) -> pt.Tile:
    column = start + pt.arange(layout.keys)[None, :]
    tail = item.length // layout.piece * layout.piece
    position = pt.where(column < tail, column, column - -item.length % layout.piece)
    visible: pt.Tile = (position < item.length) & ((column < tail) | (position >= tail))
    own = (item.row + pt.arange(layout.rows)[:, None]) // layout.group + item.diagonal
    if layout.right is not None:
        visible = visible & (position <= own + layout.right)
    if layout.left is not None:
        visible = visible & (position >= own - layout.left)
    return visible


def _is_cut(item: Item, start: Any, layout: Layout) -> Any:
    cut = start + layout.keys > item.length
    if layout.right is not None:
        cut = cut | (start + (layout.keys - 1 - layout.right) > item.row // layout.group + item.diagonal)
    if layout.left is not None:
        cut = cut | (start + layout.left < (item.row + item.rows - 1) // layout.group + item.diagonal)
    return cut


@pt.kernel(
    f"a t h j d, p s g d, p s g e?, a t h j r?, p s g r?, b c, {_SHARES}, h j?, g?, g?, {_RESULTS} -> {_PARTS}; c*s",
    schedule=schedules.attention,
)
def paged_attention(
    q: pt.Tensor,
    k: pt.Tensor,
    v: pt.Tensor | None,
    q_rest: pt.Tensor | None,
    k_rest: pt.Tensor | None,
    table: pt.Tensor,
    items: pt.Tensor | None,
    stretches: pt.Tensor | None,
    lengths: pt.Tensor,
    sinks: pt.Tensor | None,
    k_scale: pt.Tensor | None,
    v_scale: pt.Tensor | None,
    y: pt.Tensor,
    lse: pt.Tensor | None,
    parts: pt.Tensor,
    tops: pt.Tensor,
    totals: pt.Tensor,
    scale: Any,
    softcap: float,
    before: int,
    after: int,
    *,
    layout: Layout,
    options: Options,
    packed: bool,
) -> None:
    """Without `v`, the keys are the values too, and `q_rest` and `k_rest` hold the columns that only scores use.

    A length or a page out of range makes the row sums NaN, so the loop over the keys checks nothing.
    """
    layout = layout.within(options.window(before, after))
    w, h = pt.index("w h")
    g = h // (pt.size("h") // pt.size("g"))
    shares = Shares(items, stretches, lengths, layout, pt.size("c*s"))
    stretch, rows = shares.stretch(w), pt.span("m", size=layout.rows)
    if k_scale is not None:
        scale = scale * k_scale[g]
    unit = options.unit(scale, softcap)
    for number in range(stretch.first, stretch.stop):
        item = shares.item(number)
        if item.rows > 0:
            skipped = pt.where(number == stretch.first, stretch.skipped, 0)
            left = pt.where(number == stretch.stop - 1, stretch.left, 0)
            places = _places(item, rows, h, layout, packed)
            reach = (item.tile + skipped) * layout.keys, (item.tile + item.tiles - left) * layout.keys
            queries = q[*places, :]
            others = None if q_rest is None else q_rest[*places, :]
            top = pt.full((layout.rows, 1), online.LOWEST, pt.float32)
            total = pt.zeros((layout.rows, layout.keys if layout.sums_late else 1), pt.float32)
            acc = pt.zeros((layout.rows, pt.span("e").size), pt.float32)
            for step in pt.steps("c*s", size=layout.keys, within=reach):
                start = step.start
                keys = _cached(k, table, item, start, g, layout, q.dtype)
                s = pt.dot(queries, keys.T)
                if others is not None and k_rest is not None:
                    s = pt.dot(others, _cached(k_rest, table, item, start, g, layout, q.dtype).T, s)
                if options.softcap:
                    s = pt.tanh(s * (scale / softcap), fast=q.dtype is not pt.float32)
                if options.natural:
                    s = s * (softcap if options.softcap else scale)
                if _is_cut(item, start, layout):
                    s = pt.where(_visible(item, start, layout), s, -math.inf)
                peak = pt.max(s, 1, keepdims=True)
                fall = (top - peak) * (unit * online.LOG2_E)
                rises = fall < (0.0 if options.natural else -_HEADROOM)
                top, shrink = pt.where(rises, peak, top), pt.where(rises, pt.exp2(fall), 1.0)
                p = online.weights(s, top, unit, q.dtype)
                total = total * shrink + (p if layout.sums_late else pt.sum(p, 1, keepdims=True))
                values = keys if v is None else _cached(v, table, item, start, g, layout, q.dtype)
                acc = pt.dot(p.astype(q.dtype), values.pad(0), acc * shrink)

            valid = indices.is_in_range(
                table, lengths, item, reach, layout, "mla_decode" if v is None else "paged_attention"
            )
            total = nan_unless(valid, pt.sum(total, 1, keepdims=True))
            gain: Any = 1.0 if v_scale is None else v_scale[g]
            if sinks is not None:  # one more score, with no value, which an item's first part counts
                sink = pt.where(skipped == 0, sinks[h, places[3]].astype(pt.float32), -math.inf)
                top, total, shrink = online.with_sink(top, total, sink[:, None], unit)
                gain = gain * shrink
            if (skipped > 0) | (left > 0):
                slot = w, pt.where(skipped > 0, 0, 1), h, rows.narrow(stop=item.rows)
                parts[*slot, :], tops[slot], totals[slot] = acc * gain, top[:, 0] * unit, total[:, 0]
            else:
                y[*places, :] = acc * pt.where(total == 0, 0.0, gain / total)
                if lse is not None:
                    lse[places] = online.log_sum(top, total, unit)[:, 0]


@pt.kernel(f"{_SHARES}, {_PARTS}, {_RESULTS} ->", schedule=schedules.join)
def join_parts(
    items: pt.Tensor | None,
    stretches: pt.Tensor | None,
    lengths: pt.Tensor,
    parts: pt.Tensor,
    tops: pt.Tensor,
    totals: pt.Tensor,
    y: pt.Tensor,
    lse: pt.Tensor | None,
    room: int,
    before: int,
    after: int,
    *,
    layout: Layout,
    options: Options,
    packed: bool,
) -> None:
    """A cut item's first part lies in slot 1 of the worker that began it, and the others in slot 0 of the next ones."""
    layout = layout.within(options.window(before, after))
    w, h = (0, pt.index("h")) if items is None else pt.index("w h")
    rows, e = pt.tile("m e")
    shares = Shares(items, stretches, lengths, layout, room)
    stretch = shares.stretch(w)
    if rows.start < stretch.rows:
        item, live = shares.item(stretch.stop - 1), rows.narrow(stop=stretch.rows)
        top, total, acc = tops[w, 1, h, live][:, None], totals[w, 1, h, live][:, None], parts[w, 1, h, live, e]
        for helpers in pt.steps(pt.span("w").narrow(w + 1, w + 1 + stretch.helpers)):
            theirs = tops[helpers, 0, h, live][:, :, None]
            new = pt.maximum(top, pt.max(theirs, 0))
            shift = pt.where(new == -math.inf, 0.0, new)
            shrink, weights = online.power(top - shift, 1.0), online.power(theirs - shift, 1.0)
            top, total = new, total * shrink + pt.sum(weights * totals[helpers, 0, h, live][:, :, None], 0)
            acc = acc * shrink + pt.sum(weights * parts[helpers, 0, h, live, e], 0)
        places = _places(item, rows, h, layout, packed)
        y[*places, e] = acc * pt.where(total == 0, 0.0, 1 / total)
        if lse is not None and e.start == 0:
            lse[places] = online.log_sum(top, total, 1.0)[:, 0]
