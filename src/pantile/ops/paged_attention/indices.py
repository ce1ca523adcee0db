"""The checks of the lengths and pages that paged attention reads."""

from __future__ import annotations

from typing import Any

import pantile as pt
from pantile.ops.paged_attention.layout import Layout
from pantile.ops.paged_attention.plan import SPOILT, Item

_LENGTHS = "seq_lens must be from 0 to the tokens that a row of block_table has room for"
_PAGES = "block_table must give a sequence pages of the cache, or for padding only -1"


def is_in_range(
    table: pt.Tensor, lengths: pt.Tensor, item: Item, reach: tuple[Any, Any], layout: Layout, operator: str
) -> pt.Tile:
    """A program checks the entries for its own keys, `reach`, which it has just read, and the one before.

    So some program meets every change between -1 and a page.
    """
    pt.check(item.fits != 0, f"{operator}: {_LENGTHS}", got=lengths[item.sequence], interpreter_only=True)
    oldest = 0 if layout.left is None else pt.maximum(item.row // layout.group + item.diagonal - layout.left, 0)
    first = pt.maximum(oldest, reach[0] - 1) // layout.page
    stop, width = pt.cdiv(pt.minimum(item.length, reach[1]), layout.page), 32 * layout.warps
    leader, valid = table[item.sequence, first], pt.full(width, True)
    for start in range(first, stop, width):
        pages = table[item.sequence, pt.span("c", start, size=width).narrow(stop=stop)]
        known = pt.where(leader == -1, pages == -1, (pages >= 0) & (pages < pt.size("p")))
        pt.check(known, f"{operator}: {_PAGES}", got=pt.where(leader == -1, leader, pages), interpreter_only=True)
        valid = valid & known.pad(True)
    in_range: pt.Tile = (item.fits != 0) & (item.sequence != SPOILT) & pt.all(valid)
    return in_range
