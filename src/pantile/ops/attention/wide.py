"""Schedules for heads above 256, whose accumulators the warps share by columns. They are chosen by counting."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import pantile as pt
from pantile.ops._rows import cdiv
from pantile.ops.attention import grids
from pantile.ops.attention.work import Work, head_tiles

Kind = Literal["forward", "backward", "queries"]

NARROW = 256
"""The widest head that the measured schedules take."""


def is_wide(call: pt.Call) -> bool:
    return bool(max(call.sizes["d"], call.sizes["e"]) > NARROW)


def _tiles(call: pt.Call, work: Work, kind: Kind) -> Iterator[tuple[int, int, int]]:
    """The positions that a program owns, those that it takes in a step, and the stages."""
    target, packed = call.target, call.constants.get("packed", 1)
    if not work.exact:
        is_short = kind == "forward" and work.counted and call.sizes["m"] * packed <= 16
        if kind != "backward" and target.has_async_mma and not is_short:
            yield from ((64, 32, 2), (64, 16, 2))
        if target.has_cp_async and not is_short:
            yield from ((32, 32, 2), (32, 16, 2))
        yield from ((16, 32, 2),) * target.has_cp_async
        yield from ((16, 16, 2), (16, 16, 1))
    elif target.has_cp_async and kind != "backward":
        yield 16, 16, 1
    yield from ((8, 8, 1), (4, 4, 1))


def candidates(call: pt.Call, kind: Kind) -> Iterator[pt.Schedule]:
    work, target, packed = Work(call), call.target, call.constants.get("packed", 1)
    for owned, stepped, stages in _tiles(call, work, kind):
        m, n = (stepped, owned) if kind == "backward" else (owned // packed, stepped)
        steps = cdiv(call.sizes["n"], n) if call.constants.get("splits") else 0
        yield pt.Schedule(
            tile={"m": m, "n": n, **head_tiles(call)},
            warps=256 // target.warp_size,
            stages=stages,
            persistent=False,
            group=grids.longest_first(work, call, "n" if kind == "backward" else "m"),
            split=grids.split("n", grids.parts(grids.programs(call, owned), steps, 2.5, target) if steps else 1),
        )
