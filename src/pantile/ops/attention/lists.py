"""Finds the tiles that a boolean mask or a `mask_mod` leaves, so that the main kernels visit no others."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops.attention import schedules
from pantile.ops.attention.scores import allowed
from pantile.ops.attention.walk import CUT, HIDDEN, WHOLE, Options, Walk

LEAD = 4
"""Entries by which a list is longer than a row of kinds: one for the count, and the rest to keep rows aligned."""


def classify_tiles(
    extent: pt.Tensor,
    starts_q: pt.Tensor | None,
    starts_k: pt.Tensor | None,
    mask: pt.Tensor | None,
    kinds: pt.Tensor,
    left: int,
    right: int,
    *,
    options: Options,
    mask_mod: Any,
    by_keys: bool,
) -> None:
    """`extent` is never read: it has the shape of the scores. `kinds` starts as HIDDEN."""
    walk = Walk((starts_q, starts_k), left, right, options, by_keys=by_keys)
    numbers, size = pt.tile("c"), options.columns or 1
    low, high = walk.reach()
    low = pt.maximum(low, walk.origin + numbers.start * size)
    high = pt.minimum(high, walk.origin + numbers.stop * size)
    for step in pt.steps(walk.others, size=size, within=(low, high)):
        visible = allowed(walk, step, walk.head, mask, mask_mod)
        count = pt.sum(pt.sum(pt.where(visible, 1, pt.zeros((walk.own, size), pt.int32)), 1), 0)
        kind = pt.where(count == 0, HIDDEN, pt.where(count == walk.own.extent * step.extent, WHOLE, CUT))
        if walk.own.extent > 0:
            kinds[*walk.batch, walk.head, walk.number, (step.start - walk.origin) // size] = kind


CLASSIFY = [
    pt.kernel(f"{b} h m n, b+1?, b+1?, {b} h m n? -> {b} h r c", schedule=schedules.CLASSIFY)(classify_tiles)
    for b in ("b", "")
]
"""For a batch, and for varlen sequences."""


@pt.kernel("r c -> r c+4", schedule=schedules.COMPACT)
def list_tiles(kinds: pt.Tensor, tiles: pt.Tensor) -> None:
    r = pt.index("r")
    count: Any = 0
    for c in pt.steps("c"):
        seen = pt.where(kinds[r, c] != HIDDEN, 1, 0)
        tiles[r, pt.where(seen == 1, count + pt.cumsum(seen, 0), -1)] = c.index
        count += pt.sum(seen, 0)
    tiles[r, 0] = count


@pt.kernel("r c -> r c+4")
def list_tiles_in_turn(kinds: pt.Tensor, tiles: pt.Tensor) -> None:
    """For chips that cannot scatter."""
    r = pt.index("r")
    count: Any = 0
    for c in range(pt.size("c")):
        if kinds[r, c] != HIDDEN:
            count += 1
            tiles[r, count] = c
    tiles[r, 0] = count
