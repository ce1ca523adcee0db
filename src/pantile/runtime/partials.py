"""Adds up the partials of a derived gradient."""

from __future__ import annotations

from typing import Any

from pantile.ir.dtypes import float32
from pantile.language import arrays, grid
from pantile.runtime.array import Array, empty
from pantile.runtime.kernel import kernel

_MOST_ROWS = 4096  # that one launch adds up
_FOLDED_ROWS = 256


@kernel("p n -> n")
def sum_partials(partials: Any, total: Any) -> None:
    n = grid.tile("n")
    sums = arrays.zeros((n,), float32)
    for p in grid.steps("p"):
        sums += arrays.sum(partials[p, n], 0)
    total[n] = sums


def add_rows(partials: Array, total: Array) -> None:
    """Sums contiguous partials over their first axis, in a fixed order."""
    rows = partials.shape[0]
    if rows > _MOST_ROWS and rows % _FOLDED_ROWS == 0:
        fewer = empty((rows // _FOLDED_ROWS, total.size), float32)
        sum_partials(partials.reshape(_FOLDED_ROWS, fewer.size), out=fewer.reshape(-1))
        partials, rows = fewer, fewer.shape[0]
    sum_partials(partials.reshape(rows, total.size), out=total.reshape(total.size))
