"""Tiles of attention for chips with little shared memory or no asynchronous copies: the largest that fit.

These are chosen by counting bytes and registers, not by timing.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from pantile.targets import Target

Kind = Literal["forward", "backward", "queries"]

_THREADS = 256
_SLACK = 2048  # bytes for barriers, statistics and alignment
_TILES = {
    "forward": ((128, 64), (128, 32), (64, 64), (64, 32), (64, 16), (32, 16), (16, 16), (8, 8)),
    "backward": ((128, 32), (64, 32), (64, 16), (32, 32), (32, 16), (16, 16), (8, 8)),
    "queries": ((128, 32), (64, 32), (64, 16), (32, 16), (16, 16), (8, 8)),
}
_MOST_SUMS = {"forward": 80, "backward": 64, "queries": 64}  # accumulators of a thread, in a warp of 32
_MOST_SCORES = 8  # that fit beside them in the backward pass, where loads go through registers


class Fit(NamedTuple):
    """A program owns `rows` positions, and walks along the others `columns` at a time."""

    rows: int
    columns: int
    warps: int
    stages: int


def is_needed(target: Target) -> bool:
    return target.shared_bytes < 128 << 10 or not target.has_cp_async


def fit(kind: Kind, target: Target, itemsize: int, d: int, e: int, heavy: bool, twice: bool) -> Fit:
    """`d` and `e` are the heads' tiles. `twice` is whether the backward pass needs two registers for each score."""
    scalar, lanes = itemsize == 4, target.warp_size
    copied = target.has_cp_async and not scalar
    doubled = target.mma[0].a.count == target.mma[0].shape[2]  # each half of a warp holds whole operands
    for rows, columns in _TILES[kind]:
        warps = _THREADS // lanes
        if kind != "backward" and not scalar and not doubled:
            warps = min(warps, max(rows // 16, 4))
        # Weights pass through shared memory unless each warp has whole rows, in the order that a product reads.
        direct = not scalar and rows >= 16 * warps and not doubled
        exchanged = (2 - direct if kind == "backward" else 1 - direct) * rows * columns * itemsize
        owned, walked = rows * (d if kind == "forward" else d + e) * itemsize, columns * (d + e) * itemsize
        walked += 4 * rows * columns * heavy
        room = target.shared_bytes - owned - exchanged - (_SLACK if copied or not direct else 0)
        sums = rows * {"forward": e + columns, "backward": d + e, "queries": d}[kind] // (warps * lanes)
        most = (
            _MOST_SUMS[kind]
            * (2 if copied or lanes > 32 else 1)
            // (2 if scalar or (doubled and kind != "forward") else 1)
        )
        most -= 16 * (doubled and kind == "forward")  # for its larger fragments
        scores = rows * columns * (1 + twice) // (warps * lanes)
        crowded = kind == "backward" and lanes == 32 and not copied and sums == most and scores > _MOST_SCORES
        if walked * (2 if copied else 1) <= room and sums <= most and not crowded:
            break
    return Fit(rows, columns, warps, 1 if scalar else 2)
