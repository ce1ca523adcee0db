"""What constrains the schedules of cross entropy."""

from __future__ import annotations

import pantile as pt

ALONE = pt.Schedule(tile={"m": 4096}, warps=16, stages=1)


def scale(call: pt.Call) -> pt.Schedule:
    """Tiles are large and blocks persistent, so that few start only to find a factor of 1."""
    return pt.Schedule(tile={"n": 32768 // call.dtypes["gradient"].bytes}, warps=8, stages=1, persistent=True)


def statistics(call: pt.Call) -> pt.Schedule:
    """64 logits in each thread."""
    return pt.Schedule(tile={"m": min(8192 // call.constants["width"], 128)}, warps=4, stages=1)
