"""Schedules of `sparse_attention`. They are chosen by counting, and the forward one follows `mla_decode`'s."""

from __future__ import annotations

from collections.abc import Iterator

import pantile as pt
from pantile.ops import _fitting
from pantile.ops._rows import cdiv
from pantile.ops.attention import grids
from pantile.ops.attention.work import width
from pantile.targets import Target

_ROWS = 64  # of a warpgroup
_FEW_ROWS = 16
_FEW_KEYS = 256  # are not worth splitting


def survey(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"s": 2048}, warps=256 // call.target.warp_size, stages=1)


def should_split(rows: tuple[int, ...], keys: int, target: Target | None) -> bool:
    """Whether a call has so few programs, as in decoding, that blocks should share each list."""
    tokens, groups, heads = rows
    return bool(target and keys > _FEW_KEYS and 2 * tokens * groups * cdiv(heads, _ROWS) <= target.multiprocessors)


def _tilings(call: pt.Call) -> Iterator[tuple[int, int, int]]:
    """Heads, keys and warps, best first."""
    target, heads, columns = call.target, call.sizes["h"], call.sizes["e"]
    warps = 256 // target.warp_size
    if call.dtypes["q"] is pt.float32:
        yield from ((side, side, warps) for side in ((16, 8) if columns <= 256 else (8, 4)))
        return
    if heads > _FEW_ROWS and target.has_async_mma:
        yield from ((_ROWS, keys, 8 if columns > 256 else 4) for keys in (64, 32))
    elif heads > _FEW_ROWS and target.has_cp_async:
        yield 32, 32, 8
    is_crowded = target.warp_size == 32 and not target.has_cp_async  # the next tile waits in few registers
    steps = (64, 32, 16) if call.sizes["d"] + columns <= 256 else (32, 16)[is_crowded:]
    yield from ((_FEW_ROWS, keys, warps if columns > 128 else 4) for keys in steps)
    yield 8, 8, warps


def forward(call: pt.Call) -> pt.Schedule:
    sizes, dtype = call.sizes, call.dtypes["q"]

    def schedule(heads: int, keys: int, warps: int) -> pt.Schedule:
        count = 1
        if call.constants["splits"]:
            count = grids.parts(
                sizes["t"] * sizes["g"] * cdiv(sizes["h"], heads), cdiv(sizes["s"], keys), 2, call.target
            )
        return pt.Schedule(
            tile={"h": heads, "s": keys, **{dim: width(sizes[dim], dtype, 32) for dim in "der" if dim in sizes}},
            warps=warps,
            stages=1 if dtype is pt.float32 else 2,
            loader=heads == _ROWS,
            lockstep=heads == _ROWS
            and "r" in sizes,  # a fence between the two dots of the scores would wait for the first
            persistent=False,
            group=1,  # a token's programs run side by side, so L2 serves all but one
            split=grids.split("s", count),
        )

    return _fitting.first_fitting(call, (schedule(*each) for each in _tilings(call)))


def _has_whole_warpgroups(call: pt.Call) -> bool:
    """Whether the backward GEMMs get tiles of 128 heads, which gather each key once. The scheduler takes the rest."""
    return bool(
        call.target.has_async_mma
        and call.dtypes["ds" if "ds" in call.dtypes else "q"].bytes == 2
        and call.sizes["h"] >= _ROWS
    )


def _columns(size: int) -> int:
    """The tile of a head's columns that wastes least, and of those the widest."""
    return min((256, 192, 128, 64), key=lambda tile: cdiv(size, tile) * tile)


def scores(call: pt.Call) -> pt.Schedule:
    if not _has_whole_warpgroups(call):
        return pt.Schedule()
    tile = {
        "h": 128 if call.sizes["h"] > _ROWS else _ROWS,
        "s": 128,
        "d": 64,
        **({"e": 64} if "v" in call.dtypes else {}),
    }
    return _fitting.most_stages(call, pt.Schedule(tile=tile, warps=8, stages=3, persistent=True, group=1), least=2)


def queries(call: pt.Call) -> pt.Schedule:
    if not _has_whole_warpgroups(call):
        return pt.Schedule()
    tile = {"h": 128 if call.sizes["h"] > _ROWS else _ROWS, "s": 64, "d": _columns(call.sizes["d"])}
    return pt.Schedule(tile=tile, warps=8, stages=4, persistent=True, group=1)


def keys(call: pt.Call) -> pt.Schedule:
    """A program has few steps and many atomics, so a resident block loads the next one's operands meanwhile."""
    if not _has_whole_warpgroups(call):
        return pt.Schedule()
    tile = {"h": 64, "s": 128, "d": min(_columns(call.sizes["d"]), 64 if "peaks" in call.dtypes else 256)}
    return _fitting.most_stages(call, pt.Schedule(tile=tile, warps=8, stages=2, persistent=True, group=1))
