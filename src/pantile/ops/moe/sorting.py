"""Moves tokens to their experts and back.

A pair is a token and one of its choices. Pairs are put in order of expert by a stable counting sort, so every sum has
one order. `places` holds each pair's row in that order, or -1 if its id names no expert.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops.moe import schedules


@pt.kernel("p -> p: int32, e: int32", schedule=schedules.place_pairs)
def place_pairs(ids: pt.Tensor, places: pt.Tensor, ends: pt.Tensor) -> None:
    expert = pt.index("e")
    earlier = pt.zeros((pt.tile_size("p"),), pt.int32)
    for p in pt.steps("p"):
        earlier += (ids[p] >= 0) & (ids[p] < expert)
    placed = pt.sum(earlier)
    for p in pt.steps("p"):
        chosen = ids[p]
        mine = chosen == expert
        skipped = (expert == 0) & ((chosen < 0) | (chosen >= pt.size("e")))
        places[pt.where(mine | skipped, p.index, -1)] = pt.where(mine, placed + pt.cumsum(mine) - 1, -1)
        placed += pt.sum(mine)
    ends[expert] = placed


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
