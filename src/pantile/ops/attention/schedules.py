"""Schedules of attention.

Each main kernel has a function that gives its candidates, best first, and takes the first that fits. The host code
reads the same candidates where it must know the tile beforehand, to list the tiles that a mask leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal

import pantile as pt
from pantile.ops import _fitting, _tpu
from pantile.ops._rows import cdiv
from pantile.targets import Target

Candidates = Callable[[pt.Call], Iterator[pt.Schedule]]

TPU_TILE = 256
"""Queries, and keys."""
CLASSIFY = pt.Schedule(tile={"c": 4}, warps=8, stages=1)
COMPACT = pt.Schedule(tile={"c": 128}, warps=1, stages=1)

_SMALL_TILES = {  # the positions that a program owns, and those that it takes in a step
    "forward": ((128, 64), (128, 32), (64, 64), (64, 32), (64, 16), (32, 16), (16, 16), (8, 8)),
    "backward": ((128, 32), (64, 32), (64, 16), (32, 32), (32, 16), (16, 16), (8, 8)),
    "queries": ((128, 32), (64, 32), (64, 16), (32, 16), (16, 16), (8, 8)),
}
_MOST_SUMS = {"forward": 80, "backward": 64, "queries": 64}  # accumulators of a thread, in a warp of 32
_MOST_SCORES = 8  # that fit beside them in the backward pass, where loads go through registers
_MOST_OPERANDS = 64  # float32 elements of a step's GEMMs, for each thread: with so many, clang spills


class _Work:
    """What a call's options ask of the kernels.

    Attributes:
        heavy: Whether an option needs registers or shared memory for every score.
        plain: Whether none needs more than a few registers. The largest tiles leave none over.
        derived: Whether there is a `score_mod`, whose slope the backward pass needs.
        unmasked: Whether every query sees every key. With no branch in a step, clang overlaps more of it.
        triangle: Whether the window has a right bound alone.
        even: Whether the host knows how much each program has to do.
        grows: Whether the tiles may be larger than those that suit every call.
    """

    def __init__(self, call: pt.Call) -> None:
        dtypes, options = call.dtypes, call.constants["options"]
        masked = call.constants["mask_mod"] is not None or "mask" in dtypes
        self.dtype = dtypes["v"]
        self.heavy = dtypes.get("mask", pt.bool_) is not pt.bool_ or "seed" in dtypes
        self.plain = not (options.natural or options.softcap or options.dropout or masked)
        self.derived = call.constants["score_mod"] is not None
        self.unmasked = self.plain and not (options.left or options.right)
        self.triangle = options.right and not options.left
        self.even = "starts_q" not in dtypes and "tiles" not in dtypes
        self.grows = call.target.has_async_mma and dtypes["q"].bytes == 2 and self.even and self.plain


def owned_and_stepped(schedule: pt.Schedule, by_keys: bool) -> tuple[int, int]:
    """A main kernel's tile of scores, as `Options` has it."""
    m, n = schedule.tile["m"], schedule.tile["n"]
    return (n, m) if by_keys else (m, n)


def choose(candidates: Candidates, by_keys: bool, call: pt.Call) -> pt.Schedule:
    """The first candidate that fits, of those with the tile that the host code has fixed, if it has."""
    if _tpu.is_tpu(call.target):
        heads = {dim: _tpu.side(call.sizes[dim], 256) for dim in "de"}
        return pt.Schedule(tile={**{dim: _tpu.side(call.sizes[dim], TPU_TILE) for dim in "mn"}, **heads})
    options = call.constants["options"]
    fixed = options.rows, options.columns
    allowed = (each for each in candidates(call) if not options.rows or owned_and_stepped(each, by_keys) == fixed)
    return _fitting.first_fitting(call, allowed)


def head_tile(size: int, step: int = 32) -> int:
    """Whole swizzles, and little waste. A small head takes a multiple of `step`."""
    step = step if size <= 96 else 64
    return cdiv(size, step) * step


def _width(size: int, dtype: pt.DType, step: int = 64) -> int:
    return cdiv(size, 16) * 16 if dtype is pt.float32 else head_tile(size, step)  # FMAs need no swizzles


def _head_tiles(call: pt.Call, step: int = 64) -> dict[str, int]:
    return {dim: _width(call.sizes[dim], call.dtypes["v"], step) for dim in "de"}


def _is_small(target: Target) -> bool:
    """Whether it has little shared memory, or no asynchronous copies."""
    return target.shared_bytes < 128 << 10 or not target.has_cp_async


def _for_small_chips(call: pt.Call, kind: Literal["forward", "backward", "queries"]) -> Iterator[pt.Schedule]:
    """The tiles whose accumulators fit in registers, largest first. They are chosen by counting, not by timing."""
    work, target, heads = _Work(call), call.target, _head_tiles(call, 32)
    (d, e), scalar, lanes = heads.values(), work.dtype is pt.float32, target.warp_size
    copied = target.has_cp_async and not scalar
    doubled = target.mma[0].a.count == target.mma[0].shape[2]  # each half of a warp holds whole operands
    most = _MOST_SUMS[kind] * (2 if copied or lanes > 32 else 1)
    most //= 2 if scalar or (doubled and kind != "forward") else 1
    most -= 16 * (doubled and kind == "forward")  # for its larger fragments
    for rows, columns in _SMALL_TILES[kind]:
        warps = 256 // lanes
        if kind != "backward" and not scalar and not doubled:
            warps = min(warps, max(rows // 16, 4))
        sums = rows * {"forward": e + columns, "backward": d + e, "queries": d}[kind] // (warps * lanes)
        scores = rows * columns * (2 if work.derived or work.unmasked or work.heavy else 1) // (warps * lanes)
        crowded = kind == "backward" and lanes == 32 and not copied and sums == most and scores > _MOST_SCORES
        if scalar and not target.has_cp_async:
            owned = rows * (d if kind == "forward" else d + e)
            operands = owned + columns * (d + e) + rows * columns * (2 if kind == "backward" else 1)
            crowded |= operands >= _MOST_OPERANDS * warps * lanes
        if sums <= most and not crowded:
            m, n = (columns, rows) if kind == "backward" else (rows, columns)
            yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=warps, stages=1 if scalar else 2, persistent=False)


def forward(call: pt.Call) -> Iterator[pt.Schedule]:
    work, target, heads = _Work(call), call.target, _head_tiles(call, 32)
    widest = max(heads.values())
    if target.has_cp_async and not target.has_tma and work.plain:  # two blocks hide each other's barriers
        m, n = (128, 64) if widest <= 64 else (128, 32) if widest <= 128 else (64, 32)
        yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=4, stages=2, persistent=False)
    elif _is_small(target):
        yield from _for_small_chips(call, "forward")
    elif work.dtype is pt.float32:
        yield from (pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=1) for m, n in ((64, 32), (16, 16)))
    else:
        steps = (128, 64, 32) if heads["e"] <= 128 and not work.heavy else (64, 32)
        tiles = [*((128, n) for n in steps), (64, 32)]
        if work.grows and work.unmasked:  # a larger tile is a few percent faster, unless its padding costs more
            queries, keys = call.sizes["m"], call.sizes["n"]
            if widest <= 64 and _padding(queries, 192) < 1.1 * _padding(queries, 128):
                tiles.insert(0, (192, 128))
            elif set(heads.values()) == {128} and _padding(keys, 176) < 1.025 * _padding(keys, 128):
                tiles.insert(0, (128, 176))
        for m, n in tiles:
            yield pt.Schedule(
                tile={"m": m, "n": n, **heads},
                warps=m // 16,
                stages=3 if m == 192 else 2,
                overlap=True,
                turns=True,
                persistent=work.even,
                balance="m" if work.even and work.triangle else None,
            )


def _padding(size: int, tile: int) -> float:
    return cdiv(size, tile) * tile / max(size, 1)


def backward(call: pt.Call) -> Iterator[pt.Schedule]:
    work, target, heads = _Work(call), call.target, _head_tiles(call)
    widest = max(heads.values())
    if _is_small(target):
        yield from _for_small_chips(call, "backward")
    elif work.dtype is pt.float32:
        yield from (pt.Schedule(tile={"m": side, "n": side, **heads}, warps=8, stages=1) for side in (32, 16))
    else:
        m, n = 64, 64 if widest > 128 or work.heavy else 128
        if work.grows and widest <= 64 and call.sizes["m"] > 64:
            m = 128
        elif not target.has_async_mma and widest > 128:  # fragments take registers too, and so does a producer warp
            m = 16 if target.has_tma else 32
        elif not target.has_async_mma and (target.has_tma or work.derived) and widest > 64 and not work.heavy:
            m = 32
        balanced = work.grows and work.triangle and n == 64  # with more keys, persistence costs spills
        tile, balance = {"m": m, "n": n, **heads}, "n" if balanced else None
        for stages in (2, 1):
            yield pt.Schedule(tile=tile, warps=8, stages=stages, persistent=balanced, balance=balance)


def backward_queries(call: pt.Call) -> Iterator[pt.Schedule]:
    work, heads = _Work(call), _head_tiles(call)
    if _is_small(call.target):
        yield from _for_small_chips(call, "queries")
    elif work.dtype is pt.float32:
        yield from (replace(each, persistent=False) for each in backward(call))
    else:
        for m, n in ((128, 64), (128, 32), (64, 32))[work.heavy :]:
            yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=2, persistent=False)


def rows(call: pt.Call) -> pt.Schedule:
    """For kernels that go over the rows of a head once."""
    return pt.Schedule(tile={"m": _tpu.side(call.sizes["m"], 512)} if _tpu.is_tpu(call.target) else {})


def prepare(call: pt.Call) -> pt.Schedule:
    """In 16 bits it has a GEMM, which must be made as the main kernel's are."""
    if _tpu.is_tpu(call.target) or call.dtypes["y"] is pt.float32:
        return rows(call)
    e = _width(call.sizes["e"], call.dtypes["y"])
    heights = (64, 32) if call.target.has_async_mma or e > 64 else (32,)  # ptxas would spill, to fit more blocks
    tiled = (pt.Schedule(tile={"m": m, "e": e}, warps=4, stages=1, loader=False, persistent=False) for m in heights)
    return _fitting.first_fitting(call, tiled, blocks=2 if e > 128 else 1)
