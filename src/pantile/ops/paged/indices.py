"""The checks of the lengths and pages that paged attention reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pantile as pt
from pantile.ops.paged.layout import Layout
from pantile.ops.paged.plan import SPOILT, Item

_LENGTHS = "seq_lens must be from 0 to the tokens that a row of block_table has room for"
_PAGES = "block_table must give a sequence pages of the cache, or for padding only -1"


def is_in_range(
    table: pt.Tensor, lengths: pt.Tensor, item: Item, reach: tuple[Any, Any], layout: Layout, operator: str
) -> Callable[[], pt.Tile]:
    """Starts the loads, and gives what finishes the check, so that they can wait together with those of the queries.

    A program checks the entries for its own keys, `reach`, and the one before, so that some program meets every change
    between -1 and a page.
    """
    oldest = 0 if layout.left is None else pt.maximum(item.row // layout.group + item.diagonal - layout.left, 0)
    first = pt.maximum(oldest, reach[0] - 1) // layout.page
    stop, width = pt.cdiv(pt.minimum(item.length, reach[1]), layout.page), 32 * layout.warps

    def entries(start: Any) -> pt.Tile:
        return table[item.sequence, pt.span("c", start, size=width).narrow(stop=stop)]

    length, leader, early = lengths[item.sequence], table[item.sequence, first], entries(first)

    def judged(pages: pt.Tile) -> pt.Tile:
        valid = pt.where(leader == -1, pages == -1, (pages >= 0) & (pages < pt.size("p")))
        pt.check(valid, f"{operator}: {_PAGES}", got=pt.where(leader == -1, leader, pages), interpreter_only=True)
        return valid.pad(True)

    def finish() -> pt.Tile:
        fits = (length >= -1) & (length <= pt.size("c*s"))
        pt.check(fits, f"{operator}: {_LENGTHS}", got=length, interpreter_only=True)
        valid = judged(early)
        for start in range(first + width, stop, width):
            valid = valid & judged(entries(start))
        in_range: pt.Tile = fits & (item.sequence != SPOILT) & pt.all(valid)
        return in_range

    return finish
