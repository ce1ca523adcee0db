"""Schedules of `top_k` and `sample`.

No schedule depends on the number of rows, and the kernels of `sample` take no tuned ones, so a row's sums round alike
in any batch.
"""

from __future__ import annotations

import pantile as pt
from pantile.ops._rows import cdiv, power_of_two

_SURVEY_WARPS, _SURVEY_PER_THREAD = 4, 16
_SEARCH_THREADS, _SEARCH_PER_THREAD = 512, 16


def radix_select(call: pt.Call) -> pt.Schedule:
    return pt.Schedule(warps=128 // call.target.warp_size, stages=1)


def survey(call: pt.Call) -> pt.Schedule:
    width, each_warp = call.sizes["w"], call.target.warp_size * _SURVEY_PER_THREAD
    groups = min(max(_SURVEY_WARPS * each_warp // width, 1), power_of_two(call.sizes["g"]))
    return pt.Schedule(tile={"g": groups}, warps=cdiv(groups * width, each_warp), stages=1)


def search(call: pt.Call) -> pt.Schedule:
    """`r` is how many groups of a shortlist are read at a time."""
    width, groups = call.sizes["w"], power_of_two(call.sizes["g"])
    abreast = min(max(_SEARCH_THREADS * _SEARCH_PER_THREAD // width, 1), groups)
    warps = cdiv(abreast * width, call.target.warp_size * _SEARCH_PER_THREAD)
    return pt.Schedule(tile={"g": groups, "r": abreast}, warps=warps, stages=1)


def order(call: pt.Call) -> pt.Schedule:
    if call.sizes["k"] <= 64:
        return pt.Schedule(tile={"k": 16, "others": 64}, warps=1, stages=1)
    return pt.Schedule(tile={"k": 32, "others": 128}, warps=4, stages=1)
