"""What constrains the schedule of `rope`."""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import power_of_two


def rope(call: pt.Call) -> pt.Schedule:
    """A step takes a token's heads together. That measured faster than the scheduler's few heads of many tokens."""
    most = max(2048 // max(power_of_two(call.sizes["r"]), 16), 1)
    heads = {dim: min(power_of_two(call.sizes[dim]), most) for dim in "hg" if dim in call.sizes}
    tokens = min(most // max(heads.values()), power_of_two(call.sizes["s"]))
    tile = {"s": tokens, **heads, **({"d": 32} if call.constants["partial"] else {})}
    return pt.Schedule(tile=tile, warps=128 // call.target.warp_size, stages=1)
