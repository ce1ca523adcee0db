"""Schedules of `ssd`, and how it cuts up its sequences and its heads."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt
from pantile.ops import _fitting, _tpu
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.attention.work import head_tile
from pantile.ops.linear_attention.sizes import has_wgmma
from pantile.targets import Target

HEADS = 16
"""In a program that works on time steps: a sector of a row of dt."""

_LEAST_SEGMENT, _MOST_SEGMENTS = 8, 16  # the first counts chunks
_LEAST_SHARE = 4  # heads


def segments(target: Target | None, shape: tuple[int, ...], chunks: int) -> int:
    """Into how many to cut each sequence, given the states' shape and the chunks of all sequences."""
    sequences, heads, keys, columns = shape
    if target is None or _tpu.is_tpu(target):
        return 1
    room = target.multiprocessors * (2 if keys <= 128 else 1) // (sequences * heads * cdiv(columns, 64))
    count = min(room, chunks // sequences // _LEAST_SEGMENT, _MOST_SEGMENTS)
    return count if count > 2 else 1  # two would not repay the summaries


def shares(target: Target | None, programs: int, heads: int) -> int:
    """Among how many programs of `chunk_gradients` to divide a group's heads: enough to even out the waves."""
    if target is None or _tpu.is_tpu(target):
        return 1
    return max(min(4 * target.multiprocessors // programs, heads // _LEAST_SHARE), 1)


def _for_tpu(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"n": cdiv(call.sizes["n"], _tpu.LANES) * _tpu.LANES, "p": _tpu.LANES})


def by_heads(call: pt.Call) -> pt.Schedule:
    return pt.Schedule() if _tpu.is_tpu(call.target) else pt.Schedule(warps=4, stages=1, persistent=False)


def sweep(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call)
    keys, target = head_tile(call.sizes["n"]), call.target
    if call.dtypes["x"] is pt.float32:
        return pt.Schedule(tile={"n": keys, "p": 16}, warps=256 // target.warp_size, stages=1, persistent=False)
    if not target.has_async_mma:
        tile = {"n": keys, "p": 32 if keys > 128 or not target.has_cp_async else 64}
        schedule = pt.Schedule(tile=tile, warps=4, stages=2, persistent=False)
        return _fitting.most_stages(call, schedule) if target.has_cp_async else schedule
    warps = 8 if keys > 128 else 4
    schedule = pt.Schedule(tile={"n": keys, "p": 64}, warps=warps, stages=3, lockstep=True, persistent=False)
    programs = call.sizes["b"] * call.sizes.get("s", 1) * call.sizes["h"] * cdiv(call.sizes["p"], 64)
    if keys > 128 or programs <= target.multiprocessors:
        return _fitting.most_stages(call, schedule, least=2, staging=True)
    # Two blocks hide each other's waits. With outputs to make, they have registers only if there is no producer.
    loader = "y" not in call.dtypes
    return _fitting.most_stages(call, replace(schedule, loader=loader), least=2, blocks=2, staging=True)


def recur(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call)
    keys = power_of_two(call.sizes["n"])
    columns = min(max(8192 // keys, 32), power_of_two(call.sizes["p"]), 128)
    return pt.Schedule(tile={"n": keys, "p": columns}, warps=256 // call.target.warp_size, stages=1)


def chunk_gradients(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return pt.Schedule(tile={"p": _tpu.LANES})
    if has_wgmma(call.target, call.dtypes["x"]):
        columns = 32 if any(name.endswith("_rests") for name in call.dtypes) else 64
        return pt.Schedule(tile={"p": columns}, warps=8, stages=3, loader=True, lockstep=True, persistent=True)
    return pt.Schedule(tile={"p": 32}, warps=256 // call.target.warp_size, stages=1, loader=False, persistent=False)
