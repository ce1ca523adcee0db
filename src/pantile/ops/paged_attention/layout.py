"""What the kernels of paged attention know when they are compiled."""

from __future__ import annotations

from typing import Any, NamedTuple


class Layout(NamedTuple):
    """How the scores are tiled, and which of them count.

    Attributes:
        rows, keys: The size of a tile of scores.
        group: Query heads that read the same keys and share a tile. Row r is token `r // group`.
        page: Keys in a page.
        piece: Keys that are loaded as one TMA box, which lies within a page. With 1, they are gathered.
        warps, stages: Those of the main kernel's schedule, which takes fewer stages if these do not fit.
        sums_late: Whether a row's weights are summed after its last tile, since several warps share them.
        once: Whether each key is read by one program, or two side by side, and so need not stay in L2.
        overhead: What starting and finishing an item costs, in tiles of keys.
        slack: How many more tiles a worker may get, if that leaves none with two items.
        left, right: The window, with None for no bound. Each kernel sets them from its run-time scalars.
    """

    rows: int
    keys: int
    group: int
    page: int
    piece: int
    batch_invariant: bool
    warps: int
    stages: int
    sums_late: bool
    once: bool
    overhead: int
    slack: int
    left: Any = None
    right: Any = None

    def within(self, window: tuple[Any, Any]) -> Layout:
        return Layout(*self[:-2], *window)
