"""Schedules of `route`."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import power_of_two

MOST_EXPERTS = 4096


def whole_tokens(call: pt.Call) -> pt.Schedule:
    """Eight experts to a thread, so that a token of up to 256 is within one warp and a choice needs no barrier."""
    tile, lanes = {dim: power_of_two(call.sizes[dim]) for dim in "gs"}, call.target.warp_size
    width = tile["g"] * tile["s"]
    warps = min(max(width // (8 * lanes), 2), 16)
    return pt.Schedule(tile={"m": max(warps * lanes // max(width // 8, 1), 1), **tile}, warps=warps, stages=1)
