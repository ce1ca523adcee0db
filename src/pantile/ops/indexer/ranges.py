"""Which keys each token may choose from. Kernels see a varlen batch as `[1, T]` tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt
from pantile.ops._indices import check_offsets

_LENGTHS = "index_top_k: seq_lens must be from 0 to the tokens that a row of block_table has room for"
_PAGES = "index_top_k: block_table must give a sequence pages of the cache, or for padding only -1"
_ENTRIES = 256  # of a row of the table, checked in one step


@pt.bundle("b t: int32, b t: int32, b t: int32")
class Ranges(NamedTuple):
    """A token's keys are those from `starts` to `stops`: positions in its sequence, or if varlen rows of k."""

    sequences: Any
    starts: Any
    stops: Any


def _sequence_of(tokens: pt.Tile, offsets: pt.Tensor) -> pt.Tile:
    """The last that starts at or before each token, by a binary search."""
    found, reach = pt.full_like(tokens, 0), pt.size("a")
    while reach > 1:
        half = reach // 2
        found, reach = pt.where(offsets[found + half] <= tokens, found + half, found), reach - half
    return found


@pt.kernel("a+1?, a+1?, a c?, a?, b t 2? -> Ranges", schedule=pt.Schedule(tile={"t": 128}, warps=2, stages=1))
def index_ranges(
    starts_q: pt.Tensor | None,
    starts_k: pt.Tensor | None,
    table: pt.Tensor | None,
    lengths: pt.Tensor | None,
    bounds: pt.Tensor | None,
    ranges: Ranges,
    room: int,
    *,
    causal: bool,
) -> None:
    """`room` is how many keys a sequence can have, or if varlen how many there are."""
    b, t = pt.index("b"), pt.tile("t")
    tokens = t.index.astype(pt.int32)
    sequence, after = pt.full_like(tokens, b), pt.size("t") - 1 - tokens  # how many tokens follow in the sequence
    present: Any = True
    if starts_q is not None:
        sequence = _sequence_of(tokens, starts_q)
        after = pt.clamp(starts_q[sequence + 1], 0, pt.size("t")).astype(pt.int32) - 1 - tokens
        present = (starts_q[sequence] <= tokens) & (after >= 0)
    first, length = pt.full_like(tokens, 0), pt.full_like(tokens, room)
    if starts_k is not None:
        first, stop = (pt.clamp(starts_k[sequence + each], 0, room).astype(pt.int32) for each in (0, 1))
        length = pt.maximum(stop - first, 0)
    if table is not None and lengths is not None:
        length = pt.where(table[sequence, 0] == -1, 0, pt.clamp(lengths[sequence], 0, room)).astype(pt.int32)
    start, stop = pt.full_like(tokens, 0), pt.where(present, pt.maximum(length - after, 0) if causal else length, 0)
    if bounds is not None:
        stop = pt.clamp(bounds[b, t, 1], 0, stop).astype(pt.int32)
        start = pt.clamp(bounds[b, t, 0], 0, stop).astype(pt.int32)
    ranges.sequences[b, t], ranges.starts[b, t], ranges.stops[b, t] = sequence, first + start, first + stop
    share = t.start // t.size, pt.cdiv(pt.size("t"), t.size)
    if starts_q is not None:
        check_offsets(starts_q, pt.size("t"), "index_top_k: cu_seqlens_q", *share)
    if starts_k is not None:
        check_offsets(starts_k, room, "index_top_k: cu_seqlens_k", *share)


@pt.kernel("a c, a ->", schedule=pt.Schedule(warps=2, stages=1))
def check_pages(table: pt.Tensor, lengths: pt.Tensor, pages: int, page: int) -> None:
    """Integers have no NaN to show a fault by, so on a GPU a later call raises."""
    a = pt.index("a")
    length, room = lengths[a], pt.size("c") * page
    pt.check((length >= -1) & (length <= room), _LENGTHS, got=length)
    stop, leader = pt.cdiv(pt.clamp(length, 0, room), page).astype(pt.int32), table[a, 0]
    for start in range(0, stop, _ENTRIES):
        found = table[a, pt.span("c", start, size=_ENTRIES).narrow(stop=stop)]
        known = pt.where(leader == -1, found == -1, (found >= 0) & (found < pages))
        pt.check(known, _PAGES, got=pt.where(leader == -1, leader, found))
