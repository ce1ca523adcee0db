"""Schedules of `moe`, and the sizes at which it changes method."""

from __future__ import annotations

import pantile as pt
from pantile.ops._fitting import most_stages
from pantile.ops._rows import power_of_two


def needs_no_sort(tokens: int, choices: int, experts: int) -> bool:
    """Whether so few choices share an expert that reading its weights for each of them costs less than a sort."""
    return tokens == 1 or 4 * tokens * choices <= experts


def at_once(choices: int) -> int:
    return min(max(choices, 1), 8)


def place_pairs(call: pt.Call) -> pt.Schedule:
    threads, each = (256, 4) if call.sizes["p"] <= 2048 else (512, 8)
    return pt.Schedule(tile={"p": threads * each}, warps=threads // call.target.warp_size, stages=1)


def moving(call: pt.Call) -> pt.Schedule:
    width = 1024 if call.sizes["t"] < 1024 else 2048
    return pt.Schedule(tile={"n": width}, warps=128 // call.target.warp_size, stages=1)


def scaled_experts(call: pt.Call) -> pt.Schedule:
    """Results take registers twice, and a chip with no FP8 instructions needs room for the widened tiles."""
    target, height, dtype = call.target, call.constants["height"], call.dtypes["a"]
    native = any(instruction.dtypes == (dtype, dtype) for instruction in target.mma)
    wgmma = target.has_async_mma
    tile = {"n": 128 if wgmma or (native and height <= 64) else 64}
    warps, stages = 8 if wgmma or height > 64 else 4, 8 if wgmma else 4 if target.has_cp_async else 1
    schedule = pt.Schedule(tile=tile, warps=warps, stages=stages, persistent=wgmma, group=8)
    return most_stages(call, schedule, staging=True)


def row_of_pair(call: pt.Call) -> pt.Schedule:
    threads = 128 if call.sizes["n"] <= 2048 else 256
    return pt.Schedule(tile={"n": 8 * threads}, warps=threads // call.target.warp_size, stages=1)


def group_sums(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"m": 32, "n": 128}, warps=256 // call.target.warp_size, stages=1)


def gated_vectors(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(tile={"n": 4, "k": 1024}, warps=128 // call.target.warp_size, stages=2)


def summed_vectors(call: pt.Call) -> pt.Schedule:
    choices = min(power_of_two(call.sizes["j"]), 8)
    return pt.Schedule(tile={"j": choices, "n": 4, "k": 2048 // choices}, warps=256 // call.target.warp_size, stages=2)
