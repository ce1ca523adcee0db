"""Schedules of attention.

Each main kernel has a function that gives its candidates, best first, and takes the first that fits. The host code
reads the same candidates where it must know the tile beforehand, to list the tiles that a mask leaves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import pantile as pt
from pantile.ops import _fitting, _tpu
from pantile.ops._rows import cdiv
from pantile.ops.attention import grids, wide
from pantile.ops.attention.arguments import WIDEST
from pantile.ops.attention.walk import Options
from pantile.ops.attention.work import Work, head_tiles, width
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


def owned_and_stepped(schedule: pt.Schedule, by_keys: bool) -> tuple[int, int]:
    """A main kernel's tile of scores, as `Options` has it."""
    m, n = schedule.tile["m"], schedule.tile["n"]
    return (n, m) if by_keys else (m, n)


def choose(candidates: Candidates, by_keys: bool, call: pt.Call) -> pt.Schedule:
    """The first candidate that fits, of those with the tile that the host code has fixed, if it has."""
    if _tpu.is_tpu(call.target):
        heads = {dim: _tpu.side(call.sizes[dim], WIDEST) for dim in "de"}
        return pt.Schedule(tile={**{dim: _tpu.side(call.sizes[dim], TPU_TILE) for dim in "mn"}, **heads})
    options = call.constants["options"]
    fixed = options.rows, options.columns
    allowed = (each for each in candidates(call) if not options.rows or owned_and_stepped(each, by_keys) == fixed)
    return _fitting.first_fitting(call, allowed)


def _is_small(target: Target) -> bool:
    """Whether it has little shared memory, or no asynchronous copies."""
    return target.shared_bytes < 128 << 10 or not target.has_cp_async


def _for_small_chips(call: pt.Call, kind: wide.Kind) -> Iterator[pt.Schedule]:
    """The tiles whose accumulators fit in registers, largest first. They are chosen by counting, not by timing."""
    work, target, heads = Work(call), call.target, head_tiles(call, 32)
    (d, e), scalar, lanes = heads.values(), work.exact, target.warp_size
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
    work, target, heads = Work(call), call.target, head_tiles(call, 32)
    widest = max(heads.values())
    if wide.is_wide(call):
        yield from wide.candidates(call, "forward")
        return
    if work.counted and (not work.exact or _is_on_tensor_cores(call)):
        yield from grids.forward(call, work)
    if target.has_cp_async and not target.has_tma and work.plain:  # two blocks hide each other's barriers
        m, n = (128, 64) if widest <= 64 else (128, 32) if widest <= 128 else (64, 32)
        yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=4, stages=2, persistent=False)
    elif _is_small(target):
        yield from _for_small_chips(call, "forward")
    elif work.exact:
        tiles = ((128, 64), (128, 32), (64, 32), (64, 16))[2 * (work.heavy or widest > 128) :]
        order: dict[str, Any] = {"persistent": False, "group": grids.longest_first(work, call, "m")}
        for m, n in tiles if _is_on_tensor_cores(call) else ():
            yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=m // 16, stages=1, emulate=True, **order)
        yield from (pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=1) for m, n in ((64, 32), (16, 16)))
    else:
        steps = (128, 64, 32) if heads["e"] <= 128 and not work.heavy else (64, 32)
        larger = _larger_forward(call, work) if work.grows else []
        for tile in [*larger, *({"m": 128, "n": n, **heads} for n in steps), {"m": 64, "n": 32, **heads}]:
            stays = _has_waves(call, work, tile["m"])
            yield pt.Schedule(
                tile={**tile, "m": tile["m"] // call.constants.get("packed", 1)},
                warps=tile["m"] // 16,
                stages=2,
                overlap=True,
                turns=True,
                persistent=stays,
                balance="-m" if stays and work.triangle else None,
            )


def _is_on_tensor_cores(call: pt.Call) -> bool:
    """For float32. All of a call's kernels must agree, since the backward pass has to get the same scores."""
    has_backward = "row_max" in call.dtypes or "y" not in call.dtypes
    return call.target.has_async_mma and (max(call.sizes["d"], call.sizes["e"]) <= 128 or not has_backward)


def _has_waves(call: pt.Call, work: Work, m: int) -> bool:
    """Whether programs that own queries should be persistent."""
    return bool(work.even and grids.programs(call, m) > call.target.multiprocessors)


def _larger_forward(call: pt.Call, work: Work) -> list[dict[str, int]]:
    """The tile, if any, that is faster for a plain call."""
    queries, heads = call.sizes["m"], head_tiles(call, 32)
    if (
        max(heads.values()) <= 96 and call.constants.get("packed", 1) == 1
    ):  # unless its padding, its last wave or its longer diagonal costs more than it gains

        def rows(m: int) -> float:
            """Those that the busiest multiprocessor gets."""
            waves = grids.programs(call, m) / call.target.multiprocessors
            return m * (max(waves, 2) if work.triangle else math.ceil(waves))

        n, gain = (128, 1.15) if max(heads.values()) <= 64 else (96, 0.9)
        pays = (work.unmasked or (work.triangle and queries >= 1024)) and rows(192) < gain * rows(128)
        return [{"m": 192, "n": n, **heads}] if pays else []
    if 128 < heads["e"] <= 192:
        return [{"m": 128, "n": 128, "d": 160, "e": 160} if _is_160(call) else {"m": 128, "n": 96, **heads}]
    return []


def _is_160(call: pt.Call) -> bool:
    return all(128 < call.sizes[dim] <= 160 for dim in "de")


def sums_dq_apart(queries: int, head: int, options: Options, target: Target | None) -> bool:
    """Whether two more GEMMs cost less than dq's atomics, of which there are many where a program has only 64 keys."""
    is_plain = not (options.natural or options.softcap or options.dropout)
    return head > wide.NARROW or bool(target and target.has_async_mma and is_plain and head > 128 and queries > 64)


def backward(call: pt.Call) -> Iterator[pt.Schedule]:
    work, target, heads = Work(call), call.target, head_tiles(call)
    widest = max(heads.values())
    if wide.is_wide(call):
        yield from wide.candidates(call, "backward")
    elif _is_small(target):
        yield from _for_small_chips(call, "backward")
    elif work.exact:
        is_long = work.counted and not work.heavy and call.sizes["m"] > 32
        for m in (64, 32, 16)[not is_long :] if _is_on_tensor_cores(call) else ():
            order = grids.backward(call, work, m, 64)
            yield pt.Schedule(tile={"m": m, "n": 64, **heads}, warps=8, stages=1, emulate=True, **order)
        yield from (pt.Schedule(tile={"m": side, "n": side, **heads}, warps=8, stages=1) for side in (32, 16))
    else:
        m, n = 64, 64 if widest > 128 or work.heavy else 128
        if work.grows and call.sizes["m"] <= 48:
            m = next(each for each in (16, 32, 48) if call.sizes["m"] <= each)
        elif work.grows and widest <= 64 and call.sizes["m"] > 64:
            m = 128
        elif work.grows and all(64 < call.sizes[dim] <= 96 for dim in "de"):
            heads = head_tiles(call, 32)
        elif work.grows and _is_160(call) and "dq_sum" not in call.dtypes:
            m, n, heads = 32, 128, {"d": 160, "e": 160}
        elif not target.has_async_mma and widest > 128:  # fragments take registers too, and so does a producer warp
            m = 16 if target.has_tma else 32
        elif not target.has_async_mma and (target.has_tma or work.derived) and widest > 64 and not work.heavy:
            m = 32
        order = grids.backward(call, work, m, n)
        for stages in (2, 1):
            yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=stages, **order)


def backward_queries(call: pt.Call) -> Iterator[pt.Schedule]:
    work, target, sizes, heads = Work(call), call.target, call.sizes, head_tiles(call)
    order: dict[str, Any] = {"persistent": False, "group": grids.longest_first(work, call, "m")}

    def programs() -> int:
        return sizes["b"] * sizes["h"] * cdiv(sizes["m"], 64)

    def of_64_rows(n: int) -> pt.Schedule:
        splits = work.counted and not work.derived and programs() <= target.multiprocessors
        count = grids.parts(programs(), cdiv(sizes["n"], n), 2, target, uneven=work.triangle) if splits else 1
        tile, split, stages = {"m": 64, "n": n, **heads}, grids.split("n", count), 1 if work.exact else 2
        return pt.Schedule(tile=tile, warps=4, stages=stages, split=split, emulate=work.exact or None, **order)

    if wide.is_wide(call):
        yield from wide.candidates(call, "queries")
    elif _is_small(target):
        yield from _for_small_chips(call, "queries")
    elif work.exact:
        yield from map(of_64_rows, (64, 32)[work.heavy :] if _is_on_tensor_cores(call) else ())
        yield from (pt.Schedule(tile={"m": x, "n": x, **heads}, warps=8, stages=1, persistent=False) for x in (32, 16))
    else:
        if work.counted and not work.heavy and (sizes["m"] <= 64 or programs() <= target.multiprocessors):
            yield of_64_rows(64)
        tiles = [(128, 48)] if work.grows and min(heads.values()) > 192 else []
        for m, n in (*tiles, *((128, 64), (128, 32), (64, 32))[work.heavy :]):
            yield pt.Schedule(tile={"m": m, "n": n, **heads}, warps=8, stages=2, **order)


def rows(call: pt.Call) -> pt.Schedule:
    """For kernels that go over the rows of a head once."""
    return pt.Schedule(tile={"m": _tpu.side(call.sizes["m"], 512)} if _tpu.is_tpu(call.target) else {})


def prepare(call: pt.Call) -> pt.Schedule:
    """In 16 bits it has a GEMM, which must be made as the main kernel's are."""
    if _tpu.is_tpu(call.target) or call.dtypes["y"] is pt.float32:
        return rows(call)
    e = width(call.sizes["e"], call.dtypes["y"])
    heights = (64, 32) if call.target.has_async_mma or e > 64 else (32,)  # ptxas would spill, to fit more blocks
    heights = (16,) if e > wide.NARROW else heights
    tiled = (pt.Schedule(tile={"m": m, "e": e}, warps=4, stages=1, loader=False, persistent=False) for m in heights)
    return _fitting.first_fitting(call, tiled, blocks=2 if e > 128 else 1)
