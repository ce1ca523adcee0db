"""Helpers for values, which are arrays of `[threads, elements]`, or of one row where all threads agree."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rows = Array | slice
EVERY = slice(None)


def spread(value: Array, rows: int, columns: int | None = None) -> Array:
    """The value with a row for each thread."""
    if len(value) != rows:
        value = value.repeat(rows, 0)
    return value if columns is None or value.shape[1] == columns else value.repeat(columns, 1)


def packed(value: Array, rows: int, size: int) -> Array:
    """The bytes of every thread's elements, in order, as opaque items of `size` bytes."""
    return np.ascontiguousarray(spread(value, rows)).reshape(-1).view(f"V{size}")


def as_rows(positions: Array) -> Rows:
    """Sorted positions as a slice if they are consecutive, since that indexes without a copy."""
    first, last = positions.item(0), positions.item(-1)
    return slice(first, last + 1) if last - first + 1 == len(positions) else positions


def is_uniform(values: Array) -> bool:
    return values.size == 1 or not np.count_nonzero(values != values.flat[0])


def distinct(values: Array) -> list[tuple[int, Rows]]:
    """Each number that threads hold, and which of them hold it."""
    if is_uniform(values):
        return [(values.item(0), EVERY)]
    flat = values.reshape(-1)
    return [(number, flat == number) for number in np.unique(flat).tolist()]


def swizzled(addresses: Array, span: int) -> Array:
    """Shared addresses with their 16-byte chunks permuted within `span` bytes by address bits 7 and up."""
    return addresses ^ (addresses >> 3 & span - 16) if span else addresses


def name_threads(threads: Array) -> str:
    """Sorted thread numbers, in words."""
    runs = np.split(threads, np.flatnonzero(np.diff(threads) != 1) + 1)
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:4]]
    return ("threads " if len(threads) > 1 else "thread ") + ", ".join(shown) + (", ..." if len(runs) > 4 else "")
