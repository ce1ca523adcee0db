"""Moves tokens to their experts and back.

A pair is a token and one of its choices. Pairs are put in order of expert by a stable counting sort, so every sum has
one order. `places` holds each pair's row in that order, or -1 if its id names no expert.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.ops._tpu import on_tpu
from pantile.ops.moe import schedules
from pantile.runtime import host
from pantile.runtime.host import Array

CHUNK = 1024  # pairs
_MOST_BINS = 1024
_LONG_SEARCH = 1 << 21  # pairs times experts, from which two short launches beat one


@pt.kernel("p -> p: int32, e: int32, p?: int32", schedule=schedules.place_pairs)
def place_pairs(ids: pt.Tensor, places: pt.Tensor, ends: pt.Tensor, tokens: pt.Tensor | None, *, choices: int) -> None:
    """`tokens` gets the token of each row, where each has so many `choices`."""
    expert = pt.index("e")
    earlier = pt.zeros((pt.tile_size("p"),), pt.int32)
    for p in pt.steps("p"):
        earlier += (ids[p] >= 0) & (ids[p] < expert)
    placed = pt.sum(earlier)
    for p in pt.steps("p"):
        chosen = ids[p]
        mine = chosen == expert
        skipped = (expert == 0) & ((chosen < 0) | (chosen >= pt.size("e")))
        place = pt.where(mine, placed + pt.cumsum(mine) - 1, -1)
        places[pt.where(mine | skipped, p.index, -1)] = place
        if tokens is not None:
            tokens[place] = p.index // choices
        placed += pt.sum(mine)
    ends[expert] = placed


def _chunk(ids: pt.Tensor, experts: pt.Tile | int, bins: int) -> tuple[pt.Tile, pt.Span, pt.Tile]:
    """This program's number, its pairs, and their ids, with `bins` for any that names no expert."""
    chunk = pt.index("c")
    p = pt.span("p", chunk * CHUNK, size=CHUNK)
    chosen = ids[p]
    return chunk, p, pt.where((chosen >= 0) & (chosen < experts), chosen, bins).astype(pt.int32).pad(bins)


@pt.kernel("p -> c b: int32", schedule=schedules.CHUNKS)
def count_chunks(ids: pt.Tensor, counts: pt.Tensor, experts: int, *, bins: int) -> None:
    chunk, _, chosen = _chunk(ids, experts, bins)
    counts[chunk, pt.span("b", 0, size=bins)] = pt.histogram(chosen, bins)


@pt.kernel("p, c b -> p: int32, e: int32, p?: int32", schedule=schedules.CHUNKS)
def place_chunks(
    ids: pt.Tensor,
    counts: pt.Tensor,
    places: pt.Tensor,
    ends: pt.Tensor,
    tokens: pt.Tensor | None,
    *,
    choices: int,
    bins: int,
) -> None:
    """As `place_pairs`, in which every expert goes through all the pairs. Here each chunk of them is sorted once."""
    (chunk, p, chosen), b = _chunk(ids, pt.size("e"), bins), pt.span("b", 0, size=bins)
    everywhere = earlier = pt.zeros((8, bins), pt.int32)
    for c in pt.steps("c", size=8):
        found = counts[c, b].pad(0)
        everywhere, earlier = everywhere + found, earlier + pt.where(c.index.pad(0)[:, None] < chunk, found, 0)
    total, own = pt.sum(everywhere, 0), counts[chunk, b].pad(0)
    stops = pt.cumsum(total)
    shifts = stops - total + pt.sum(earlier, 0) - (pt.cumsum(own) - own)  # from a sorted chunk's positions to rows
    keys = pt.sort(chosen * CHUNK + pt.arange(CHUNK))
    expert, pair = keys // CHUNK, p.start + keys % CHUNK
    place = pt.where(expert < bins, pt.take_along_axis(shifts, expert, 0) + pt.arange(CHUNK), -1).astype(pt.int32)
    places[pair] = place
    if tokens is not None:
        tokens[place] = pair // choices
    if chunk == 0:
        ends[pt.span("e", 0, size=bins)] = stops


def sort_pairs(ids: Array, places: Array, ends: Array, tokens: Array | None) -> None:
    """Fills `places`, each expert's end and, if it is wanted, each row's token. `ids` is `[tokens, choices]`."""
    pairs, experts, choices = ids.reshape(-1), ends.size, max(ids.shape[1], 1) if tokens is not None else 1
    out = places.reshape(-1), ends, tokens
    if on_tpu() or experts > _MOST_BINS or pairs.size * max(experts, 128) <= _LONG_SEARCH:
        place_pairs(pairs, out=out, choices=choices)
        return
    bins = max(1 << (experts - 1).bit_length(), 32)
    counts = count_chunks(pairs, experts, out=host.empty((cdiv(pairs.size, CHUNK), bins), pt.int32), bins=bins)
    place_chunks(pairs, counts, out=out, choices=choices, bins=bins)


def _each_choice(places: pt.Tensor, token: pt.Tile, first: int, count: int) -> list[tuple[int, pt.Tile]]:
    """`count` of a token's choices, each with its place."""
    choices = [first + j for j in pt.unroll(range(count))]
    return [(j, pt.where(j < pt.size("j"), places[token, j], -1)) for j in choices]


@pt.kernel("t n, t j, t j? -> p n")
def scatter_rows(x: pt.Tensor, places: pt.Tensor, weights: pt.Tensor | None, rows: pt.Tensor, *, at_once: int) -> None:
    token, n = pt.index("t"), pt.tile("n")
    row = x[token, n]
    for first in range(0, pt.size("j"), at_once):
        for j, place in _each_choice(places, token, first, at_once):
            rows[place, n] = row if weights is None else row * weights[token, j]


@pt.kernel("p n, t j, t j?, t j?, e n? -> t n")
def combine_rows(
    rows: pt.Tensor,
    places: pt.Tensor,
    weights: pt.Tensor | None,
    ids: pt.Tensor | None,
    bias: pt.Tensor | None,
    y: pt.Tensor,
    *,
    at_once: int,
) -> None:
    token, n = pt.index("t"), pt.tile("n")
    total = pt.zeros((n,), pt.float32)
    for first in range(0, pt.size("j"), at_once):
        for j, place in _each_choice(places, token, first, at_once):
            row = rows[place, n]
            if ids is not None and bias is not None:
                row = row + bias[pt.where(place >= 0, ids[token, j], -1), n]
            total += row * (1.0 if weights is None else pt.where(place >= 0, weights[token, j], 0))
    y[token, n] = total
