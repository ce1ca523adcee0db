"""Sums along the last axis, whichever axis is contiguous."""

from __future__ import annotations

import pantile as pt
from pantile.ops.reductions.schedules import sums


@pt.kernel("... m n -> ... m", schedule=sums)
def sum_rows(x: pt.Tensor, total: pt.Tensor) -> None:
    m = pt.tile("m")
    acc = pt.zeros((m, pt.tile_size("n")), pt.float32)  # a sum for each column of the tile rounds less than one
    for n in pt.steps("n"):
        acc += x[..., m, n]
    total[..., m] = pt.sum(acc, 1)
