"""What kernels do about an index out of range. `what` names the operator and its argument, as "rope: positions".

The interpreter raises at once. On a GPU, an id that spoils one row makes that row NaN. One that drops a write, and
offsets, which belong to no one row, make a later call raise.
"""

from __future__ import annotations

import math
from typing import Any

import pantile as pt

_ENTRIES = 256  # of a list of offsets, checked in one step


def names_row(ids: pt.Tile, rows: Any, what: str) -> pt.Tile:
    """Whether each id is a row of a table or -1, which is padding. The caller makes the others NaN."""
    valid: pt.Tile = (ids >= -1) & (ids < rows)
    pt.check(valid, f"{what} must be rows of the table, or -1 for padding", got=ids, interpreter_only=True)
    return valid


def nan_unless(valid: pt.Tile | bool, x: Any) -> pt.Tile:
    return pt.where(valid, x, math.nan)


def check_offset(offsets: pt.Tensor, i: pt.Tile | int, total: Any, what: str) -> pt.Tile:
    """Checks that entry i is from the one before, or 0, to `total`, and gives whether it is. Any past the last is."""
    offset = offsets[i]
    valid: pt.Tile = (i >= offsets.shape[0]) | ((offsets[i - 1] <= offset) & (offset >= 0) & (offset <= total))
    pt.check(valid, f"{what} must never fall, and must lie from 0 to the number of rows", got=offset)
    return valid


def check_offsets(offsets: pt.Tensor, total: Any, what: str, program: Any = 0, programs: Any = 1) -> None:
    """Checks every entry. So many programs share the work."""
    for step in range(program, pt.cdiv(offsets.shape[0], _ENTRIES), programs):
        check_offset(offsets, step * _ENTRIES + pt.arange(_ENTRIES), total, what)
