"""Schedules of linear attention."""

from __future__ import annotations

from dataclasses import replace

import pantile as pt
from pantile.ops import _fitting, _tpu
from pantile.ops._rows import cdiv, power_of_two
from pantile.ops.attention.work import head_tile
from pantile.ops.linear_attention.sizes import has_wgmma


def _for_tpu(call: pt.Call, whole: str = "", tiled: str = "") -> pt.Schedule:
    wholes = {dim: cdiv(max(call.sizes[dim], 1), _tpu.LANES) * _tpu.LANES for dim in whole}
    return pt.Schedule(tile={**wholes, **dict.fromkeys(tiled, _tpu.LANES)})


def solve_chunks(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k")
    return pt.Schedule(tile={"k": head_tile(call.sizes["k"])}, warps=4, stages=1, loader=False, persistent=False)


def solve_precisely(call: pt.Call) -> pt.Schedule:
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


def solve_vector(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="k")
    warps, stages = (
        (4, 3) if call.target.has_async_mma else (256 // call.target.warp_size, 1 + call.target.has_cp_async)
    )
    return pt.Schedule(tile={"k": 32}, warps=warps, stages=stages, loader=False, persistent=False)


def solve_vector_precisely(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="kc")
    return pt.Schedule(
        tile={"k": 32, "c": 512}, warps=128 // call.target.warp_size, stages=1, loader=False, persistent=False
    )


def scalar_gradients(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="v")
    if has_wgmma(call.target, call.dtypes["q"]):
        values = 32 if any(name.endswith("_rests") for name in call.dtypes) else 64
        return pt.Schedule(tile={"v": values}, warps=8, stages=2, loader=True, lockstep=True, persistent=True)
    return pt.Schedule(tile={"v": 32}, warps=256 // call.target.warp_size, stages=1, loader=False, persistent=False)


def vector_gradients(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="kv")
    if has_wgmma(call.target, call.dtypes["q"]):
        return pt.Schedule(tile={"k": 64, "v": 64}, warps=8, stages=2, loader=True, persistent=False)
    return pt.Schedule(tile={"k": 32, "v": 32}, warps=4, stages=1, loader=False, persistent=False)


def vector_delta_gradients(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, tiled="v")
    if not has_wgmma(call.target, call.dtypes["q"]):
        return pt.Schedule(tile={"v": 32}, warps=256 // call.target.warp_size, stages=1, loader=False, persistent=False)
    values = 32 if any(name.endswith("_rests") for name in call.dtypes) else 64
    if call.constants["precise"] or call.dtypes["q"] is pt.float16 or call.dtypes["gates"] is pt.float32:
        # Operands in halves need the registers that a producer would cap.
        return pt.Schedule(tile={"v": values}, warps=8, stages=2, loader=False, persistent=True)
    return pt.Schedule(tile={"v": values}, warps=8, stages=2, loader=True, lockstep=True, persistent=True)


def sweep(call: pt.Call) -> pt.Schedule:
    across = "w" if "w" in call.sizes else "v"
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k", tiled=across)
    keys, target = head_tile(call.sizes["k"]), call.target
    if call.dtypes["q"] is pt.float32:
        return pt.Schedule(tile={"k": keys, across: 16}, warps=256 // target.warp_size, stages=1, persistent=False)
    if not target.has_async_mma:
        prefetches = not target.has_cp_async  # into registers, which the delta rule then runs short of
        values = 32 if keys > 128 or prefetches or call.constants["precise"] else 64
        warps = 256 // target.warp_size if prefetches and "solves" in call.dtypes else 4
        is_kda = "reading" in call.dtypes  # whose third tile leaves a warp of 32 no registers to prefetch into
        stages = 1 if is_kda and prefetches and target.warp_size == 32 else 2
        warps = 256 // target.warp_size if is_kda and call.constants["precise"] else warps
        loader = False if call.constants["precise"] else None  # a producer warp would cap the registers
        tile = {"k": keys, across: values}
        schedule = pt.Schedule(tile=tile, warps=warps, stages=stages, loader=loader, persistent=False)
        if prefetches and call.constants["closely"] and not _fitting.fits(call, replace(schedule, stages=1)):
            schedule = replace(schedule, tile={"k": keys, across: 16})  # both halves of the state pass through LDS
        return schedule if prefetches and not is_kda else _fitting.most_stages(call, schedule)
    heads = call.sizes["b"] * call.sizes.get("p", 1) * call.sizes["h"]
    paired = keys <= 128 and heads * cdiv(call.sizes["v"], 64) > target.multiprocessors and call.sizes["v"] >= 128
    if call.constants["closely"] or ("reading" in call.dtypes and (call.constants["precise"] or across == "w")):
        paired = False  # it would spill, or have room for one stage only
    if call.constants["precise"] and call.constants["back"] and "firsts" in call.dtypes:
        paired = False  # its producer would be short of registers
    tile, warps = {"k": keys, across: 128 if paired else 64}, 8 if paired or keys > 128 else 4
    large = keys > 128 or (keys == 128 and (paired or call.constants["precise"]))  # these were timed with two stages
    schedule = pt.Schedule(tile=tile, warps=warps, stages=2 if large else 3, lockstep=True, persistent=False)
    return _fitting.most_stages(call, schedule, staging="reading" not in call.dtypes)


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


def remember(call: pt.Call) -> pt.Schedule:
    if _tpu.is_tpu(call.target):
        return _for_tpu(call, whole="k")
    return pt.Schedule(warps=4 if "vectors" in call.dtypes else 1, stages=1, persistent=False)


def chain(call: pt.Call) -> pt.Schedule:
    keys = head_tile(call.sizes["k"])
    warps = 256 // call.target.warp_size
    schedule = pt.Schedule(tile={"k": keys}, warps=warps, stages=2, persistent=False, emulate=call.target.has_async_mma)
    return _fitting.most_stages(call, schedule)
