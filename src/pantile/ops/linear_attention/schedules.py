"""Schedules of linear attention."""

from __future__ import annotations

import pantile as pt
from pantile.ops import _fitting, _tpu
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.attention.work import head_tile
from pantile.ops.linear_attention.sizes import has_wgmma


def _for_tpu(call: pt.Call, whole: str = "", tiled: str = "") -> pt.Schedule:
    wholes = {dim: cdiv(max(call.sizes[dim], 1), _tpu.LANES) * _tpu.LANES for dim in whole}
    return pt.Schedule(tile={**wholes, **dict.fromkeys(tiled, _tpu.LANES)})


def mix_scalar(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k")
    # A producer warp's registers would cost the inverse a third program.
    loader = has_wgmma(call.target, call.dtypes["q"]) and "solves" not in call.dtypes
    return pt.Schedule(tile={"k": head_tile(call.sizes["k"])}, warps=4, stages=1, loader=loader, persistent=False)


def mix_precisely(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k", tiled="c")
    keys = head_tile(call.sizes["k"])
    return pt.Schedule(tile={"k": keys, "c": 512}, warps=4, stages=1, loader=False, persistent=False)


def mix_vector(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="k")
    keys, stages = (64, 2) if has_wgmma(call.target, call.dtypes["q"]) else (32, 1)
    warps = 128 // call.target.warp_size  # more threads would each load less than 16 bytes
    return pt.Schedule(tile={"k": keys}, warps=warps, stages=stages, loader=False, persistent=False)


def scalar_gradients(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="v")
    if has_wgmma(call.target, call.dtypes["q"]):
        values = 32 if call.dtypes.keys() & {"state_rests", "dstate_rests"} else 64
        loader = "dr" not in call.dtypes  # the delta rule needs every register
        return pt.Schedule(tile={"v": values}, warps=8, stages=2, loader=loader, persistent=loader)
    return pt.Schedule(tile={"v": 32}, warps=256 // call.target.warp_size, stages=1, loader=False, persistent=False)


def vector_gradients(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="kv")
    if has_wgmma(call.target, call.dtypes["q"]):
        return pt.Schedule(tile={"k": 64, "v": 64}, warps=8, stages=2, loader=True, persistent=False)
    return pt.Schedule(tile={"k": 32, "v": 32}, warps=4, stages=1, loader=False, persistent=False)


def sweep(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k", tiled="v")
    keys, target = head_tile(call.sizes["k"]), call.target
    if call.dtypes["q"] is pt.float32:
        return pt.Schedule(tile={"k": keys, "v": 16}, warps=256 // target.warp_size, stages=1, persistent=False)
    if not target.has_async_mma:
        prefetches = not target.has_cp_async  # into registers, which the delta rule then runs short of
        values = 32 if keys > 128 or prefetches or call.constants["precise"] else 64
        warps = 256 // target.warp_size if prefetches and "solves" in call.dtypes else 4
        loader = False if call.constants["precise"] else None  # a producer warp would cap the registers
        schedule = pt.Schedule(tile={"k": keys, "v": values}, warps=warps, stages=2, loader=loader, persistent=False)
        return schedule if prefetches else _fitting.most_stages(call, schedule)
    paired = keys <= 128 and call.sizes["b"] * call.sizes["h"] * (call.sizes["v"] // 128) >= target.multiprocessors
    tile, warps = {"k": keys, "v": 128 if paired else 64}, 8 if paired or keys > 128 else 4
    large = keys > 128 or (keys == 128 and (paired or call.constants["precise"]))  # these were timed with two stages
    schedule = pt.Schedule(tile=tile, warps=warps, stages=2 if large else 3, lockstep=True, persistent=False)
    return _fitting.most_stages(call, schedule, staging=True)


def recur(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k", tiled="v")
    keys = power_of_two(call.sizes["k"])
    values = min(max(8192 // keys, 32), power_of_two(call.sizes["v"]))
    return pt.Schedule(tile={"k": keys, "v": values}, warps=256 // call.target.warp_size if keys > 128 else 4, stages=1)


def recur_back(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k")
    return pt.Schedule(tile={"k": power_of_two(call.sizes["k"])}, warps=256 // call.target.warp_size, stages=1)


def chain(call: pt.Call) -> pt.Schedule:
    keys = head_tile(call.sizes["k"])
    return pt.Schedule(tile={"k": keys}, warps=256 // call.target.warp_size, stages=1, persistent=False)
