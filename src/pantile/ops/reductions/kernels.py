"""Sums along the last axis, whichever axis is contiguous."""

from __future__ import annotations

import pantile as pt
from pantile.ops.reductions.schedules import sums


def add_up(x: pt.Tensor, m: pt.Span, columns: pt.Span | str) -> pt.Tile:
    acc = pt.zeros((m, pt.tile_size("n")), pt.float32)  # threads meet once, after the loop
    for n in pt.steps(columns):
        acc += x[..., m, n]
    return pt.sum(acc, 1)


@pt.kernel("... m n -> ... m", schedule=sums)
def sum_rows(x: pt.Tensor, total: pt.Tensor) -> None:
    m = pt.tile("m")
    total[..., m] = add_up(x, m, "n")


@pt.kernel("... m n -> ... m p: float32", schedule=sums)
def partial_sums(x: pt.Tensor, partials: pt.Tensor) -> None:
    split, columns = pt.split("n", over="p")
    m = pt.tile("m")
    partials[..., m, split] = add_up(x, m, columns)
